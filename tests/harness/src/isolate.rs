//! Runs the calling program again where it can leave nothing behind.
//!
//! The first process fetches the tools, and cleans up at the end. It starts a keeper, which as root is PID 1 of new
//! namespaces and otherwise leads a process group. The keeper starts the program proper. When that ends, or the
//! first process does, the keeper takes every process with it, and the mounts and the network go with them.

use crate::tools::{self, Tool};
use anyhow::{Context, Result};
use nix::{
    sys::{
        signal::{Signal, killpg},
        wait::{WaitStatus, wait},
    },
    unistd::{Pid, geteuid},
};
use std::{
    collections::BTreeSet,
    env, fs, io,
    path::{Path, PathBuf},
    process::{self, Command, Stdio},
};
use tokio::signal::unix::{SignalKind, signal};

const HOME: &str = "REFGATE_HARNESS_HOME";
const ROLE: &str = "REFGATE_HARNESS_ROLE";
const NO_NODES: &str = "REFGATE_HARNESS_NO_NODES";
const ETCD: &str = "REFGATE_HARNESS_ETCD";
const NAMESPACES: [&str; 6] = ["--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"];

pub struct Sandbox {
    /// A directory that is removed at the end.
    pub home: PathBuf,
    /// Why there can be no kubelets, where there cannot.
    pub no_nodes: Option<String>,
    /// It is chosen outside, where what is missing can still be fetched.
    pub(crate) etcd: PathBuf,
}

/// Call this first in `main`. It returns only in the isolated process, which has no route out: so it fetches the
/// cluster's tools, and `more`, beforehand.
pub fn isolate(more: &[(Tool, &str)]) -> Result<Sandbox> {
    let path = |name| env::var_os(name).map(PathBuf::from).with_context(|| format!("{name} is not set"));
    let sandbox = || Ok(Sandbox { home: path(HOME)?, no_nodes: env::var(NO_NODES).ok(), etcd: path(ETCD)? });
    match env::var(ROLE).as_deref() {
        Ok("program") => sandbox(),
        Ok(_) => keep(&sandbox()?.home),
        Err(_) => process::exit(supervise(more)?),
    }
}

/// Fetches the tools that are missing. Returns etcd, and why there can be no kubelets where there cannot.
pub fn fetch(more: &[(Tool, &str)]) -> Result<(PathBuf, Option<String>)> {
    anyhow::ensure!(cfg!(target_os = "linux"), "the cluster needs Linux");
    for (tool, program) in [(Tool::kubernetes(), "kubectl"), (Tool::helm(), "helm")].iter().chain(more) {
        tool.program(program)?;
    }
    let etcd = tools::choose_etcd()?;
    let can_unshare =
        || Command::new("unshare").args(NAMESPACES).arg("true").output().is_ok_and(|output| output.status.success());
    let no_nodes = if !geteuid().is_root() {
        Some("kubelets need root".into())
    } else if !can_unshare() {
        Some("kubelets need namespaces of their own, and unshare was refused".into())
    } else {
        tools::runtime().err().map(|error| format!("{error:#}"))
    };
    Ok((etcd, no_nodes))
}

fn supervise(more: &[(Tool, &str)]) -> Result<i32> {
    let (etcd, no_nodes) = fetch(more)?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        let [interrupt, terminate, hang_up] =
            [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
        let (mut interrupt, mut terminate, mut hang_up) = (interrupt?, terminate?, hang_up?);
        let (home, cgroups) = (tempfile::Builder::new().prefix("refgate-").tempdir()?, container_cgroups());
        let mut command =
            tokio::process::Command::new(if no_nodes.is_some() { env::current_exe()? } else { "unshare".into() });
        match &no_nodes {
            Some(why) => command.env(NO_NODES, why),
            None => command.args(NAMESPACES).arg(env::current_exe()?),
        };
        for (name, _) in env::vars_os().filter(|(name, _)| name.to_string_lossy().to_lowercase().ends_with("_proxy")) {
            command.env_remove(name);
        }
        command
            .args(env::args_os().skip(1))
            .env(HOME, home.path())
            .env(ETCD, etcd)
            .env(ROLE, "keeper")
            .stdin(Stdio::piped())
            .process_group(0);
        let mut keeper = command.spawn()?;
        let lifeline = keeper.stdin.take();
        tokio::select! {
            _ = keeper.wait() => {}
            _ = interrupt.recv() => eprintln!("\nInterrupted; cleaning up ..."),
            _ = terminate.recv() => {}
            _ = hang_up.recv() => {}
        }
        drop(lifeline);
        keeper.wait().await?;
        let code = fs::read_to_string(home.path().join("exit-code")).ok().and_then(|code| code.parse().ok());
        // runc makes one for each container, outside every namespace. Only an empty one can be removed.
        container_cgroups().difference(&cgroups).for_each(|cgroup| drop(fs::remove_dir(cgroup)));
        // A process that has just been killed may still finish a write.
        for _ in 0..50 {
            if fs::remove_dir_all(home.path()).is_ok() {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        Ok(code.unwrap_or(130))
    })
}

fn keep(home: &Path) -> Result<Sandbox> {
    fn end() -> ! {
        if process::id() != 1 {
            let _ = killpg(Pid::this(), Signal::SIGKILL);
        }
        process::exit(0)
    }
    let program = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env(ROLE, "program")
        .stdin(Stdio::null())
        .spawn()?
        .id();
    std::thread::spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        end()
    });
    // As PID 1 it also reaps the orphans that containerd leaves.
    let code = loop {
        match wait()? {
            WaitStatus::Exited(pid, code) if pid.as_raw() as u32 == program => break code,
            WaitStatus::Signaled(pid, signal, _) if pid.as_raw() as u32 == program => break 128 + signal as i32,
            _ => {}
        }
    };
    let _ = fs::write(home.join("exit-code"), code.to_string());
    end()
}

/// The cgroups that are named like a container, at the places where runc would make one for this process.
fn container_cgroups() -> BTreeSet<PathBuf> {
    let root = Path::new("/sys/fs/cgroup");
    let children =
        |directory: PathBuf| fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own: Vec<_> = own
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .flat_map(|path| Path::new(path.trim_start_matches('/')).ancestors())
        .collect();
    let places: BTreeSet<_> = children(root.into())
        .chain([root.into()])
        .flat_map(|hierarchy| own.iter().map(move |path| hierarchy.join(path)))
        .collect();
    let is_id = |path: &PathBuf| {
        path.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| name.len() == 64 && name.bytes().all(|byte| byte.is_ascii_hexdigit()))
    };
    places.into_iter().flat_map(children).filter(is_id).collect()
}
