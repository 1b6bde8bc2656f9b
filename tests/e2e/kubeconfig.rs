//! A command must reach the cluster that kubectl would, as the same user. Each case is run with both.
//!
//! The users have no rights, so the API server's refusal names the user and the namespace that were chosen. The other
//! cluster is a port that the test holds, and on which nothing listens.

use crate::support::*;
use anyhow::{Result, ensure};
use futures::{StreamExt, stream};
use harness::{Cluster, Output, run, until};
use serde_json::{Value, json};
use std::{path::PathBuf, time::Duration};
use tokio::net::{TcpListener, TcpSocket};

tests! {
    Api:
        files_and_flags_choose_what_they_choose_for_kubectl,
        no_error_repeats_a_token,
        a_credential_plugin_runs_once_and_only_if_the_kuberc_allows_it,
        the_request_timeout_takes_the_place_of_the_usual_one;
    Nodes:
        a_pods_service_account_is_used_only_where_kubectl_would_use_it;
}

/// Gives a process a Pod's files, in a mount namespace of its own.
const AS_IN_A_POD: &str = "mount -t tmpfs tmpfs /var/run && mkdir -p /var/run/secrets/kubernetes.io \
    && cp -r account /var/run/secrets/kubernetes.io/serviceaccount && exec \"$@\"";

struct Stage<'a> {
    cluster: &'a Cluster,
    directory: PathBuf,
    bob: String,
    closed: TcpSocket,
}

impl<'a> Stage<'a> {
    async fn new(cluster: &'a Cluster) -> Result<Self> {
        let (ns, closed) = (cluster.plain().await?, TcpSocket::new_v4()?);
        closed.bind(([127, 0, 0, 1], 0).into())?;
        let token = async |name| {
            ns.create("serviceaccounts", name, json!({})).await?;
            let request = ns.api.post(&(ns.path("serviceaccounts", name) + "/token"), json!({"spec": {}})).await?;
            anyhow::Ok(text(&request["status"]["token"]).to_owned())
        };
        let (alice, bob, pod) = tokio::try_join!(token("alice"), token("bob"), token("pod"))?;
        let write = |name: &str, content: &str| cluster.write(&format!("{}/{name}", ns.name), content);
        let config = |server, token: &str| cluster.kubeconfig(server, json!({"token": token}));
        let changed = |mut config: Value, pointer: &str, value: Value| {
            config.pointer_mut(pointer).into_iter().for_each(|field| *field = value.clone());
            config.to_string()
        };
        let (here, elsewhere) = (config(cluster.api.address, &alice), config(closed.local_addr()?, &alice));
        let cluster_of = |config: &Value| config["clusters"][0]["cluster"].clone();
        let context = |cluster, namespace| json!({"cluster": cluster, "user": "bob", "namespace": namespace});
        let more = json!({
            "apiVersion": "v1", "kind": "Config", "current-context": "bob",
            "clusters": [{"name": "here", "cluster": cluster_of(&here)}, {"name": "away", "cluster": cluster_of(&elsewhere)}],
            "users": [{"name": "bob", "user": {"token": bob}}],
            "contexts": [{"name": "bob", "context": context("here", "bobs")}, {"name": "away", "context": context("away", "")}],
        });
        let exec =
            json!({"apiVersion": "client.authentication.k8s.io/v1", "command": "false", "interactiveMode": "Never"});
        let authority = std::fs::read_to_string(cluster.sandbox.home.join("ca.crt"))?;
        let files = [
            ("alice", here.to_string()),
            ("home/.kube/config", here.to_string()),
            ("elsewhere", elsewhere.to_string()),
            ("more", more.to_string()),
            ("admin", std::fs::read_to_string(cluster.sandbox.home.join("admin.kubeconfig"))?),
            ("no-current", changed(here.clone(), "/current-context", json!(""))),
            ("dangling", changed(here.clone(), "/current-context", json!("absent"))),
            ("blank-namespace", changed(more.clone(), "/contexts/0/context/namespace", json!(""))),
            ("exec", changed(here.clone(), "/users/0/user", json!({"exec": exec}))),
            ("twice", changed(more, "/clusters/1/name", json!("here"))),
            ("empty", String::new()),
            ("malformed", "users: [{name: a, user: {token: marked, as-groups: marked}}]".into()),
            ("account/token", pod),
            ("account/namespace", "pods".into()),
            ("account/ca.crt", authority),
        ];
        files.iter().try_for_each(|(name, content)| write(name, content).map(drop))?;
        Ok(Self { cluster, directory: cluster.sandbox.home.join(&ns.name), bob, closed })
    }

    /// The words of `line` are variables, such as `KUBECONFIG=a:b`, and then flags.
    async fn run(&self, program: &[&str], line: &str, in_a_pod: bool) -> Result<Output> {
        let (server, closed) = (self.cluster.api.address, format!("http://{}", self.closed.local_addr()?));
        let line = line
            .replace("$SERVER", &format!("https://{server}"))
            .replace("$BOB", &self.bob)
            .replace("$CLOSED", &closed);
        let words: Vec<_> = line.split_whitespace().collect();
        let (variables, flags) = words.split_at(words.iter().take_while(|word| !word.starts_with('-')).count());
        let mut command = self.cluster.command(if in_a_pod { "unshare" } else { "env" });
        command.current_dir(&self.directory).env("HOME", &self.directory);
        for name in ["KUBECONFIG", "KUBERNETES_SERVICE_HOST", "POD_NAMESPACE"] {
            command.env_remove(name);
        }
        // Without this, kubectl's last resort would be whatever listens on localhost:8080.
        command.env("KUBERNETES_MASTER", closed);
        if in_a_pod {
            command.args(["--mount", "sh", "-c", AS_IN_A_POD, "sh", "env"]);
            command.env("KUBERNETES_SERVICE_HOST", server.ip().to_string());
            command.env("KUBERNETES_SERVICE_PORT", server.port().to_string());
        }
        run(command.args(variables).args(program).args(flags), b"").await
    }

    async fn refgate(&self, line: &str, in_a_pod: bool) -> Result<Output> {
        self.run(&[&self.cluster.options.binary.to_string_lossy(), "status"], line, in_a_pod).await
    }

    async fn compare(&self, in_a_pod: bool, cases: &[(&'static str, &str)]) -> Result<()> {
        let kubectl = self.cluster.kubectl()?.as_std().get_program().to_string_lossy().into_owned();
        let compare = async |(line, want): &(&'static str, &str)| {
            let theirs = self.run(&[&kubectl, "get", "pods"], line, in_a_pod).await?;
            ensure!(outcome(&theirs) == *want, "kubectl does not give {want:?}: {theirs:?}");
            let ours = self.refgate(line, in_a_pod).await?;
            ensure!(outcome(&ours) == *want, "refgate does not give {want:?}: {ours:?}");
            Ok(())
        };
        all_of(
            stream::iter(cases).map(async |case| (case.0, compare(case).await)).buffered(2).collect::<Vec<_>>().await,
        )
    }
}

fn outcome(output: &Output) -> String {
    let quoted_after = |words: &str| output.stderr.split_once(words)?.1.split('"').next();
    match quoted_after("forbidden: User \"").zip(quoted_after("in the namespace \"")) {
        Some((user, namespace)) => format!("{} in {namespace}", user.rsplit(':').next().unwrap_or_default()),
        None if output.code == Some(0) => "allowed".into(),
        None => "fails".into(),
    }
}

async fn files_and_flags_choose_what_they_choose_for_kubectl(cluster: &Cluster) -> Result<()> {
    let cases = [
        ("", "fails"),
        ("HOME=home", "alice in default"),
        ("HOME=home KUBECONFIG=", "alice in default"),
        ("HOME=home KUBECONFIG=:", "fails"),
        ("HOME=home KUBECONFIG=absent", "fails"),
        ("KUBECONFIG=absent:empty:alice", "alice in default"),
        ("KUBECONFIG=alice:malformed", "fails"),
        ("KUBECONFIG=alice:elsewhere:more", "alice in default"),
        ("KUBECONFIG=elsewhere:alice", "fails"),
        ("KUBECONFIG=no-current:more", "bob in bobs"),
        ("KUBECONFIG=blank-namespace", "bob in default"),
        ("KUBECONFIG=twice", "fails"),
        ("KUBECONFIG=alice --kubeconfig more -n other", "bob in other"),
        ("KUBECONFIG=alice --kubeconfig absent", "fails"),
        ("KUBECONFIG=alice:more --context bob --request-timeout 30", "bob in bobs"),
        ("KUBECONFIG=alice:more --context= --user bob --request-timeout 0", "bob in default"),
        ("KUBECONFIG=alice --user absent", "fails"),
        ("KUBECONFIG=more --context away --cluster here", "bob in default"),
        ("KUBECONFIG=more --cluster away", "fails"),
        ("KUBECONFIG=more --cluster absent", "fails"),
        ("KUBECONFIG=elsewhere -s $SERVER", "alice in default"),
        ("KUBECONFIG=alice --tls-server-name wrong.test", "fails"),
        ("KUBECONFIG=exec --token $BOB", "bob in default"),
        ("--server $SERVER --token $BOB", "fails"),
        ("--server $SERVER --token $BOB --certificate-authority account/ca.crt", "bob in default"),
        ("--server $SERVER --token $BOB --insecure-skip-tls-verify", "bob in default"),
        ("KUBECONFIG=admin --as carol", "carol in default"),
        ("KUBECONFIG=admin --as carol --as-group a --as-group system:masters", "allowed"),
        ("KUBECONFIG=admin --as-group system:masters", "fails"),
    ];
    Stage::new(cluster).await?.compare(false, &cases).await
}

async fn a_pods_service_account_is_used_only_where_kubectl_would_use_it(cluster: &Cluster) -> Result<()> {
    let cases = [
        ("", "pod in pods"),
        ("POD_NAMESPACE=told", "pod in told"),
        ("KUBECONFIG=absent -n other", "pod in other"),
        ("KUBECONFIG=no-current", "pod in pods"),
        ("--kubeconfig empty", "pod in pods"),
        ("--token $BOB", "bob in pods"),
        ("KUBECONFIG=absent:more", "bob in bobs"),
        ("KUBECONFIG=absent:elsewhere", "fails"),
        ("KUBECONFIG=malformed", "fails"),
        ("KUBECONFIG=dangling", "fails"),
        ("--kubeconfig absent", "fails"),
        ("--context absent", "fails"),
        ("--server $CLOSED/other", "fails"),
        ("--as carol", "fails"),
        ("--request-timeout 30s", "fails"),
    ];
    let stage = Stage::new(cluster).await?;
    stage.compare(true, &cases).await?;
    // Here kubectl takes the Pod's namespace, which means nothing in the cluster that the kubeconfig names.
    assert_eq!(outcome(&stage.refgate("KUBECONFIG=alice", true).await?), "alice in default");
    Ok(())
}

async fn no_error_repeats_a_token(cluster: &Cluster) -> Result<()> {
    let stage = Stage::new(cluster).await?;
    for (line, cause) in [
        ("KUBECONFIG=alice --token marked", "401"),
        ("KUBECONFIG=alice --token -marked", "401"),
        ("KUBECONFIG=alice --token marked\u{7}", "cannot be sent"),
        ("KUBECONFIG=alice --token marked --token marked", "multiple times"),
        ("KUBECONFIG=elsewhere --token marked", "cannot reach"),
        ("KUBECONFIG=malformed", "malformed at line 1"),
        ("--token marked --help", "--token <TOKEN>"),
    ] {
        let said = format!("{:?}", stage.refgate(line, false).await?);
        assert!(said.contains(cause) && !said.contains("marked"), "{line}: {said}");
    }
    Ok(())
}

async fn the_request_timeout_takes_the_place_of_the_usual_one(cluster: &Cluster) -> Result<()> {
    // It takes connections and never answers, as a server that hangs does.
    let silent = TcpListener::bind("127.0.0.1:0").await?;
    let line = format!("status --server http://{} --request-timeout 10ms", silent.local_addr()?);
    // A list's own deadline is 15 s, so within this limit only the flag can end the command.
    let attempt = async || Ok(tokio::time::timeout(Duration::from_secs(12), cluster.refgate(&line)).await.ok());
    assert_has(until("the command to give up", attempt).await??.stderr, &["did not answer in time"]);
    Ok(())
}

async fn a_credential_plugin_runs_once_and_only_if_the_kuberc_allows_it(cluster: &Cluster) -> Result<()> {
    const API: &str = "client.authentication.k8s.io/v1";
    let ns = cluster.gated().await?;
    hold(&ns, "p").await?;
    let write = |name: &str, content: String| cluster.write(&format!("{}/{name}", ns.name), content);
    let admin: Value =
        serde_saphyr::from_str(&std::fs::read_to_string(cluster.sandbox.home.join("admin.kubeconfig"))?)?;
    let token = &admin["users"][0]["user"]["token"];
    let runs = write("runs", String::new())?;
    let explain = async |status: Value, kuberc: &str| {
        let answer = write(
            "answer",
            serde_saphyr::to_string(&json!({"apiVersion": API, "kind": "ExecCredential", "status": status}))?,
        )?;
        let arguments = json!(["-c", r#"echo >>"$0"; cat "$1""#, write("runs", String::new())?, answer]);
        let user = json!({"exec": {"apiVersion": API, "command": "sh", "args": arguments}});
        let mut command = cluster.command(&cluster.options.binary);
        command.env("KUBECONFIG", write("kubeconfig", cluster.kubeconfig(cluster.api.address, user).to_string())?);
        command.env("KUBERC", write("kuberc", kuberc.into())?).args(["explain", "pod/p", "-n", &ns.name]);
        let output = run(&mut command, b"").await?;
        anyhow::Ok((std::fs::read(&runs)?.len(), output.stdout + &output.stderr))
    };
    let allowing = |entry| format!("{{credentialPluginPolicy: Allowlist, credentialPluginAllowlist: [{entry}]}}");
    for (kuberc, want, words) in [
        (String::new(), 1, "held for"),
        ("\u{feff}kind: Preference\r\naliases: []\r\n".into(), 1, "held for"),
        (allowing("{command: sh}"), 1, "held for"),
        (allowing("{name: sh}"), 1, "held for"),
        (allowing("{command: /nowhere/sh}"), 0, "not in credentialPluginAllowlist"),
        ("credentialPluginPolicy: DenyAll".into(), 0, "is DenyAll"),
        ("credentialPluginPolicy: denyall".into(), 0, "and not AllowAll"),
        ("credentialPluginPolicy: [".into(), 0, "malformed"),
    ] {
        let (count, said) =
            explain(json!({"token": token, "expirationTimestamp": "2100-01-01T00:00:00Z"}), &kuberc).await?;
        ensure!(count == want && said.contains(words), "with {kuberc} it ran {count} times: {said}");
    }
    let (count, said) = explain(json!({"token": token, "expirationTimestamp": "2000-01-01T00:00:00Z"}), "").await?;
    ensure!(count > 1 && said.contains("held for"), "with an expired token it ran {count} times: {said}");
    // The last run has left a kubeconfig with that plugin, and watches must get its token too.
    let (home, shown) = (runs.with_file_name("kubeconfig"), write("shown", String::new())?);
    let mut watch = cluster.command(&cluster.options.binary);
    watch.args(["status", "--watch", "-n", &ns.name]).env("KUBECONFIG", home).env("KUBERC", "off");
    let watching = watch.stdout(std::fs::File::create(&shown)?).kill_on_drop(true).spawn()?;
    for name in ["first", "later"] {
        hold(&ns, name).await?;
        until("status to show it", async || Ok(std::fs::read_to_string(&shown)?.contains(name).then_some(()))).await?;
    }
    drop(watching);
    // The API server does not know this certificate, so its refusal shows that the key could be used.
    let own = rcgen::generate_simple_self_signed(["stranger".into()])?;
    let pair = json!({"clientCertificateData": own.cert.pem(), "clientKeyData": own.signing_key.serialize_pem()});
    let (count, said) = explain(pair, "").await?;
    ensure!(count == 1 && said.contains("answered 40"), "with a certificate it ran {count} times: {said}");
    Ok(())
}
