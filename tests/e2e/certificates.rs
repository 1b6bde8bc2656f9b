//! The serving certificate: made, renewed, repaired, or supplied from outside.

use crate::support::*;
use anyhow::Result;
use harness::{Cluster, Namespace, Replica, SYSTEM, Via, is_gated, parked, until};
use serde_json::{Value, json};

tests! {
    Alone:
        renewal_and_repair_fail_no_call,
        a_supplied_certificate_is_served_and_reloaded_without_a_restart;
}

/// Whether every replica completes a new handshake with a client that trusts only these CAs.
pub async fn all_trusted(replicas: &[Replica], authorities: &[u8]) -> Result<bool> {
    for replica in replicas {
        if replica.webhook(authorities)?.call("GET", "/healthz", &Value::Null).await.is_err() {
            return Ok(false);
        }
    }
    Ok(true)
}

async fn stored_ca(cluster: &Cluster) -> Result<String> {
    shell(
        cluster,
        &cluster.system(),
        r#"kubectl get secret refgate-tls -o 'go-template={{index .data "ca.crt" | base64decode}}'"#,
    )
    .await?
    .success()
}

/// Waits until a CA other than `old` is in use. All the while, the published bundle must trust every replica.
async fn await_switch(cluster: &Cluster, ns: &Namespace, replicas: &[Replica], old: &str) -> Result<String> {
    until("a new certificate", async || {
        assert!(
            all_trusted(replicas, &cluster.ca_bundle().await?).await?,
            "a replica serves what the bundle does not trust"
        );
        assert!(is_gated(&ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?));
        let new = stored_ca(cluster).await?;
        Ok((new != old && all_trusted(replicas, new.as_bytes()).await?).then_some(new))
    })
    .await
}

async fn renewal_and_repair_fail_no_call(cluster: &Cluster) -> Result<()> {
    let (ns, system) = (cluster.gated().await?, cluster.system());
    cluster.scale(0).await?;
    system.delete("secrets", "refgate-tls").await?;
    cluster.upgrade(&["tls.lifetime=45s", "replicaCount=3"]).await?;
    let (replicas, first) = (cluster.replicas().await?, stored_ca(cluster).await?);
    assert!(all_trusted(&replicas, first.as_bytes()).await?, "replicas that started together disagree");

    let renewed = await_switch(cluster, &ns, &replicas, &first).await?;
    system.delete("secrets", "refgate-tls").await?;
    await_switch(cluster, &ns, &replicas, &renewed).await?;

    cluster.api.patch(CONFIGURATION, json!([{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}])).await?;
    until("the bundle", async || Ok(all_trusted(&replicas, &cluster.ca_bundle().await?).await?.then_some(()))).await?;
    // The next test must not inherit a certificate that is about to expire.
    cluster.scale(0).await?;
    system.delete("secrets", "refgate-tls").await.map(drop)
}

async fn a_supplied_certificate_is_served_and_reloaded_without_a_restart(cluster: &Cluster) -> Result<()> {
    let (ns, system) = (cluster.gated().await?, cluster.system());
    // As cert-manager writes it for a self-signed Issuer.
    let issue = || {
        let identity = rcgen::generate_simple_self_signed([format!("refgate.{SYSTEM}.svc")])?;
        let pem = identity.cert.pem();
        anyhow::Ok((
            json!({"stringData": {"ca.crt": pem, "tls.crt": pem, "tls.key": identity.signing_key.serialize_pem()}}),
            pem,
        ))
    };
    let (secret, first) = issue()?;
    system.create("secrets", "own", secret).await?;
    cluster.upgrade(&["tls.source=secret", "tls.secretName=own"]).await?;
    let replicas = cluster.replicas().await?;
    assert!(all_trusted(&replicas, first.as_bytes()).await?);

    system.patch("secrets", "own", json!({"stringData": {"tls.key": "damaged"}})).await?;
    until("a complaint", async || {
        Ok(cluster.refgate_logs().await?.contains("tls.key holds no PEM private key").then_some(()))
    })
    .await?;
    assert!(all_trusted(&replicas, first.as_bytes()).await?);

    let (secret, second) = issue()?;
    system.patch("secrets", "own", secret).await?;
    until("the new certificate", async || {
        assert!(all_trusted(&replicas, &cluster.ca_bundle().await?).await?);
        Ok(all_trusted(&replicas, second.as_bytes()).await?.then_some(()))
    })
    .await?;
    assert!(is_gated(&ns.dry_run(json!({"spec": parked("s", Via::Env)})).await?.json()?));
    assert!(cluster.replica_pods().await?.iter().all(|pod| pod["status"]["containerStatuses"][0]["restartCount"] == 0));
    Ok(())
}
