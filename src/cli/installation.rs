//! Finds where refgate runs, and with which settings.

use crate::{
    cluster::{Api, Error, inspect},
    settings::Settings,
};
use k8s_openapi::api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration};

/// Its Service, Deployment and ServiceAccount share the name.
pub struct Installed {
    pub namespace: String,
    pub name: String,
}

/// The webhook for Pods, of the first installation.
pub fn webhook(installations: &[MutatingWebhookConfiguration]) -> Option<&MutatingWebhook> {
    installations
        .iter()
        .flat_map(|found| found.webhooks.iter().flatten())
        .find(|webhook| webhook.name == "pods.refgate.dev")
}

impl Installed {
    pub fn of(webhook: &MutatingWebhook) -> Option<Self> {
        let service = webhook.client_config.service.as_ref()?;
        Some(Self { namespace: service.namespace.clone(), name: service.name.clone() })
    }

    /// Someone who may not list webhook configurations gets the place that the manual installs to.
    pub async fn find(api: &Api) -> Self {
        let installations = inspect::installations(api).await.unwrap_or_default();
        let usual = || Self { namespace: "refgate-system".into(), name: "refgate".into() };
        webhook(&installations).and_then(Self::of).unwrap_or_else(usual)
    }

    pub async fn settings(&self, api: &Api) -> Result<Settings, Error> {
        let deployment = inspect::deployment(api, &self.namespace, &self.name).await?;
        let containers =
            deployment.spec.and_then(|spec| spec.template.spec).into_iter().flat_map(|spec| spec.containers);
        let arguments = containers.filter(|container| container.name == "refgate").find_map(|container| container.args);
        Settings::read(&arguments.unwrap_or_default())
            .map_err(|_| Error::Unparseable("a Deployment with flags of another release".into()))
    }
}

/// The installed chart's settings where this user can read them, and otherwise the defaults.
pub async fn settings(api: &Api) -> anyhow::Result<Settings> {
    Ok(Installed::find(api).await.settings(api).await.or_else(|_| Settings::read(&[]))?)
}
