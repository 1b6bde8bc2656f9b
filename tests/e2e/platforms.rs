//! Platforms that cannot be run here. Each is played by a webhook or a policy that does what its source does.

use crate::{chart, stale, support::*};
use anyhow::Result;
use harness::{Answer, CHART, Cluster, Intercept, SYSTEM, Via, condition, merged, parked, reader, run, until};
use serde_json::{Value, json};

tests! {
    Api:
        the_hooks_clean_up_after_themselves_and_can_be_left_out,
        no_policy_looks_at_the_secrets_of_other_namespaces_and_idle_seats_are_lent;
    Alone:
        on_openshift_a_pod_that_has_its_creators_scc_is_released,
        karpenter_is_given_an_affinity_that_it_adds_a_node_for,
        applying_the_rendered_chart_does_not_switch_gating_off,
        a_ca_bundle_that_something_else_writes_is_only_read;
}

const ADMISSION: &str = "/apis/admissionregistration.k8s.io/v1";

async fn rendered(cluster: &Cluster, values: &str) -> Result<Vec<Value>> {
    let text = run(cluster.helm()?.args(["template", "refgate", CHART, "-n", SYSTEM, "--set", values]), b"")
        .await?
        .success()?;
    Ok(serde_saphyr::from_multiple(&text)?)
}

async fn the_hooks_clean_up_after_themselves_and_can_be_left_out(cluster: &Cluster) -> Result<()> {
    let is_hook = |object: &Value| object["metadata"]["annotations"]["helm.sh/hook"].is_string();
    assert!(
        !rendered(cluster, "hooks.uninstall=false,hooks.test=false,rbac.namespaces={a}").await?.iter().any(is_hook)
    );
    let jobs = Vec::from_iter(
        rendered(cluster, "rbac.namespaces={a}").await?.into_iter().filter(|object| object["kind"] == "Job"),
    );
    assert_eq!(jobs.len(), 2);
    for job in jobs {
        assert_has(&job["metadata"]["annotations"]["helm.sh/hook-delete-policy"], &["hook-failed"]);
        assert!(job["spec"]["activeDeadlineSeconds"].as_u64().is_some_and(|seconds| seconds < 300));
    }
    Ok(())
}

async fn no_policy_looks_at_the_secrets_of_other_namespaces_and_idle_seats_are_lent(cluster: &Cluster) -> Result<()> {
    let objects = rendered(cluster, "replicaCount=2").await?;
    let constraints = objects.iter().map(|object| &object["spec"]["matchConstraints"]);
    let selectors = Vec::from_iter(
        constraints.filter(|found| found.to_string().contains("secrets")).map(|found| &found["namespaceSelector"]),
    );
    assert_eq!(selectors, [&json!({"matchLabels": {"kubernetes.io/metadata.name": SYSTEM}})]);
    assert!(objects.iter().any(|object| object["spec"]["limited"]["lendablePercent"] == 50));
    Ok(())
}

async fn on_openshift_a_pod_that_has_its_creators_scc_is_released(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    // SCC admission judges each update afresh, by the rights of whoever makes it, and writes its annotations again.
    let may_use = "authorizer.group('security.openshift.io').resource('securitycontextconstraints').namespace(request.namespace).name('anyuid').check('use').allowed()";
    let constraints = json!({
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": ns.name}},
        "resourceRules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]}],
    });
    let validations =
        json!([{"expression": may_use, "message": "unable to validate against any security context constraint"}]);
    let named = |spec: Value| json!({"metadata": {"name": ns.name}, "spec": spec});
    cluster
        .api
        .post(
            &format!("{ADMISSION}/validatingadmissionpolicies"),
            named(json!({"matchConstraints": constraints, "validations": validations})),
        )
        .await?;
    cluster
        .api
        .post(
            &format!("{ADMISSION}/validatingadmissionpolicybindings"),
            named(json!({"policyName": ns.name, "validationActions": ["Deny"]})),
        )
        .await?;
    let rewrite = |_: &Value| {
        let add = |key: &str| json!({"op": "add", "path": format!("/metadata/annotations/{key}"), "value": "again"});
        json!([add("openshift.io~1scc"), add("security.openshift.io~1validated-scc-subject-type")])
    };
    let _rewriter = cluster.intercept(&[&ns], Intercept::PODS, Answer::Mutate(rewrite)).await?;
    let annotations = json!({"openshift.io/scc": "anyuid"});
    ns.annotated_pod("p", annotations.clone(), parked("p", Via::Env)).await?;
    let refgate = cluster.api.with_header("impersonate-user", &format!("system:serviceaccount:{SYSTEM}:refgate"));
    let update = async |name: &str| {
        anyhow::Ok(refgate.call("PATCH", &format!("{}?dryRun=All", ns.path("pods", name)), &json!({})).await?.status)
    };
    until("the policy", async || Ok((update("p").await? != 200).then_some(()))).await?;
    ns.secret("p", "value").await?;
    ns.held_for("p", "any security context constraint").await?;

    cluster.upgrade(&["openshift.useSCCs={anyuid}", "strategy.rollingUpdate.maxSurge=2"]).await?;
    ns.await_pod("p", "a release", |pod| (condition(pod)["status"] == "True").then_some(())).await?;
    ns.annotated_pod("free", annotations, parked("p", Via::Env)).await?;
    assert_eq!(update("free").await?, 200, "the two annotations are not tolerated");
    assert_eq!(
        cluster.replica_pods().await?[0]["metadata"]["annotations"]["openshift.io/required-scc"],
        "restricted-v2"
    );

    // OpenShift enforces permissions for owner references, and a restore loses the certificate's owner.
    cluster.start_api_server_with(2, &["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]).await?;
    cluster.route_service(2, false);
    let lost = json!({"metadata": {"ownerReferences": null}, "data": {"ca.crt": null}});
    cluster.system().patch("secrets", "refgate-tls", lost).await?;
    until("a renewal", async || {
        Ok(cluster.system().get("secrets", "refgate-tls").await?["data"].get("ca.crt").map(drop))
    })
    .await
}

/// Karpenter passes over a Pod whose required affinity has fields, or the label for the host name.
fn karpenter_provisions_for(pod: &Value) -> bool {
    let affinity = pod["spec"]["affinity"]["nodeAffinity"].to_string();
    !affinity.contains("matchFields") && !affinity.contains("kubernetes.io/hostname")
}

async fn karpenter_is_given_an_affinity_that_it_adds_a_node_for(cluster: &Cluster) -> Result<()> {
    let label = async |node: &str, labels: Value| {
        cluster.api.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"labels": labels}})).await
    };
    label("node-0", json!({"karpenter.sh/nodepool": "small", "example.com/id": "first"})).await?;
    label("node-1", json!({"example.com/id": "second"})).await?;
    let outcome = async {
        let ns = stale::with_stale_node(cluster, true).await?;
        ns.pod("named", reader("s", Via::Volume)).await?;
        assert_has(ns.event("named", "AvoidingStaleNodes").await?, &["Karpenter", "gate.nodeLabel"]);
        assert!(!karpenter_provisions_for(&ns.released("named").await?));
        doctor_says(cluster, "", &["warning  steering", "Karpenter"]).await?;
        ns.pod("pool", merged(reader("s", Via::Volume), json!({"nodeSelector": {"karpenter.sh/nodepool": "small"}})))
            .await?;
        ns.pod("pinned", harness::on("node-0", reader("s", Via::Volume))).await?;
        ns.held_for("pool", "every node that fits").await?;

        cluster
            .upgrade(&["gate.nodeLabel=example.com/id", "gate.staleNodes=steer", "strategy.rollingUpdate.maxSurge=2"])
            .await?;
        let pod = ns
            .await_pod("pool", "an unschedulable Pod", |pod| {
                pod["status"].to_string().contains("Unschedulable").then(|| pod.clone())
            })
            .await?;
        assert!(karpenter_provisions_for(&pod), "{}", pod["spec"]["affinity"]);
        ns.stays_held("pinned").await?;
        doctor_says(cluster, "", &["ok       steering", "example.com/id"]).await?;
        // The pool gains a node.
        label("node-1", json!({"karpenter.sh/nodepool": "small"})).await?;
        assert_eq!(ns.saw("pool").await?, "new");
        anyhow::Ok(())
    };
    let outcome = outcome.await;
    for node in ["node-0", "node-1"] {
        label(node, json!({"karpenter.sh/nodepool": null, "example.com/id": null})).await?;
    }
    outcome
}

async fn applying_the_rendered_chart_does_not_switch_gating_off(cluster: &Cluster) -> Result<()> {
    let ns = cluster.gated().await?;
    chart::uninstall(cluster).await?;
    let mut helm = cluster.helm()?;
    helm.args([
        "template",
        "refgate",
        CHART,
        "-n",
        SYSTEM,
        "--set",
        "image.repository=example.test/refgate,image.tag=test,hooks.test=false",
    ]);
    let manifests = run(&mut helm, b"").await?.success()?;
    let kubectl =
        async |verb: &str| run(cluster.kubectl()?.args([verb, "-f", "-"]), manifests.as_bytes()).await?.success();
    kubectl("apply").await?;
    let outcome = async {
        until("the Job to end", async || {
            Ok((cluster.system().get("jobs", "refgate-uninstall").await?["status"]["succeeded"] == 1).then_some(()))
        })
        .await?;
        assert_has(
            shell(cluster, &cluster.system(), "kubectl logs job/refgate-uninstall").await?.success()?,
            &["Nothing was changed", "--no-hooks"],
        );
        await_gating(&ns, true).await
    };
    let outcome = outcome.await;
    kubectl("delete").await?;
    chart::await_no_traces(cluster).await.and(outcome)
}

async fn a_ca_bundle_that_something_else_writes_is_only_read(cluster: &Cluster) -> Result<()> {
    let (ns, system) = (cluster.gated().await?, cluster.system());
    let issue = async || {
        let identity = rcgen::generate_simple_self_signed([format!("refgate.{SYSTEM}.svc")])?;
        let certificate = identity.cert.pem();
        let data =
            json!({"ca.crt": certificate, "tls.crt": certificate, "tls.key": identity.signing_key.serialize_pem()});
        system
            .apply(
                "issuer",
                &json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "injected"}, "stringData": data}),
            )
            .await?;
        anyhow::Ok(certificate)
    };
    // Before 1.19, cert-manager's injector replaces the whole bundle.
    let inject = async |certificate: &str| {
        let count = cluster.configuration().await?["webhooks"].as_array().map_or(0, Vec::len);
        let bundle = json!(k8s_openapi::ByteString(certificate.into()));
        let set =
            |index| json!({"op": "add", "path": format!("/webhooks/{index}/clientConfig/caBundle"), "value": bundle});
        cluster.api.patch(CONFIGURATION, (0..count).map(set).collect()).await
    };
    let first = issue().await?;
    let annotation = r"webhook.annotations.cert-manager\.io/inject-ca-from=refgate-system/injected";
    cluster
        .upgrade(&["tls.source=secret", "tls.secretName=injected", annotation, "strategy.rollingUpdate.maxSurge=2"])
        .await?;
    inject(&first).await?;
    await_gating(&ns, true).await?;

    let second = issue().await?;
    let is_left_alone = async |certificate: &str| {
        stays("the bundle is left alone, and is enough", async || {
            let (bundle, replicas) = (cluster.ca_bundle().await?, cluster.replicas().await?);
            Ok(bundle == certificate.as_bytes() && crate::certificates::all_trusted(&replicas, &bundle).await?)
        })
        .await
    };
    is_left_alone(&first).await?;
    inject(&second).await?;
    let replicas = cluster.replicas().await?;
    until("the switch", async || {
        Ok(crate::certificates::all_trusted(&replicas, second.as_bytes()).await?.then_some(()))
    })
    .await?;
    is_left_alone(&second).await
}
