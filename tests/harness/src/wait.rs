use anyhow::{Result, bail, ensure};
use std::time::Duration;
use tokio::time::{Instant, sleep};

const POLL: Duration = Duration::from_millis(100);

/// Polls until there is a value. The limit is far above what anything takes: it only ends a test that has failed.
pub async fn until<T>(what: &str, poll: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    within(Duration::from_secs(90), what, poll).await
}

pub async fn within<T>(limit: Duration, what: &str, mut poll: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let deadline = Instant::now() + limit;
    loop {
        match poll().await {
            Ok(Some(value)) => return Ok(value),
            Ok(None) if Instant::now() > deadline => bail!("gave up waiting for {what}"),
            Err(error) if Instant::now() > deadline => bail!("gave up waiting for {what}: {error:#}"),
            _ => sleep(POLL).await,
        }
    }
}

/// Fails if something does not remain true for this long. It is for what must outlast one of refgate's own periods.
pub async fn throughout(period: Duration, what: &str, mut poll: impl AsyncFnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + period;
    while Instant::now() < deadline {
        ensure!(poll().await?, "it did not stay true that {what}");
        sleep(POLL).await;
    }
    Ok(())
}
