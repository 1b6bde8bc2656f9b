//! Reads certificates, and works out what the `caBundle` should be.

use crate::cluster::write::tls::Material;
use anyhow::{Context, anyhow};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use std::{sync::Arc, time::Duration};
use tokio_rustls::rustls::{
    RootCertStore,
    client::{verify_server_cert_signed_by_trust_anchor, verify_server_name},
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};

/// Beside those in use, so that a Secret that is replaced again and again cannot grow the bundle without end.
const MOST_OLD_AUTHORITIES: usize = 4;

type Der = CertificateDer<'static>;

#[expect(deprecated, reason = "only for lacking post-quantum key exchange; kube and rcgen share it")]
pub fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Material that has been found fit to serve.
pub struct Parsed {
    pub material: Material,
    pub key: Arc<CertifiedKey>,
    /// Empty where the Secret has no `ca.crt`. The `caBundle` is then someone else's to fill.
    pub authorities: Vec<Der>,
    not_before: Timestamp,
    pub not_after: Timestamp,
}

impl Parsed {
    pub fn new(material: Material, host: &str) -> anyhow::Result<Self> {
        let chain = certificates(&material.certificate);
        let leaf = chain.first().context("tls.crt holds no PEM certificate")?;
        let (not_before, not_after) = validity(leaf).context("tls.crt is not a valid certificate")?;
        verify_server_name(&ParsedCertificate::try_from(leaf)?, &ServerName::try_from(host)?)
            .map_err(|_| anyhow!("tls.crt is not for {host}"))?;
        // The parser's own errors quote the line that they fail on.
        let key =
            PrivateKeyDer::from_pem_slice(&material.key).map_err(|_| anyhow!("tls.key holds no PEM private key"))?;
        let key = CertifiedKey::from_der(chain, key, &provider())
            .map_err(|_| anyhow!("tls.key is not the key of tls.crt"))?;
        Ok(Self { authorities: certificates(&material.ca), key: Arc::new(key), material, not_before, not_after })
    }

    /// Whether an API server with this `caBundle` would accept it.
    pub fn is_trusted_by(&self, bundle: &[u8]) -> bool {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(bundle));
        let Some((leaf, intermediates)) = self.key.cert.split_first() else { return false };
        let (now, algorithms) = (UnixTime::now(), provider().signature_verification_algorithms.all);
        certificates(bundle).contains(leaf)
            || ParsedCertificate::try_from(leaf).is_ok_and(|leaf| {
                verify_server_cert_signed_by_trust_anchor(&leaf, &roots, intermediates, now, algorithms).is_ok()
            })
    }

    /// Renewal is due when a third of the lifetime is left.
    pub fn renewal_in(&self, now: Timestamp) -> Duration {
        let spare = self.not_after.duration_since(self.not_before) / 3;
        (self.not_after.duration_since(now) - spare).try_into().unwrap_or_default()
    }
}

pub fn certificates(pem: &[u8]) -> Vec<Der> {
    CertificateDer::pem_slice_iter(pem).map_while(Result::ok).collect()
}

pub fn validity(certificate: &[u8]) -> Option<(Timestamp, Timestamp)> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let time = |time: x509_parser::time::ASN1Time| Timestamp::from_second(time.timestamp()).ok();
    time(parsed.validity().not_before).zip(time(parsed.validity().not_after))
}

/// The bundle to write, unless each webhook's has every `required` CA and, if it is time to `prune`, no other.
pub fn bundle(required: &[Der], published: &[&[u8]], prune: bool) -> Option<Vec<u8>> {
    let published: Vec<_> = published.iter().map(|pem| certificates(pem)).collect();
    let within = |some: &[Der], all: &[Der]| some.iter().all(|der| all.contains(der));
    if required.is_empty()
        || published.iter().all(|bundle| within(required, bundle) && (!prune || within(bundle, required)))
    {
        return None;
    }
    let others = published.first().into_iter().flatten().filter(|der| !prune && !required.contains(der));
    let (mut pem, mut written) = (Vec::new(), Vec::new());
    for der in required.iter().chain(others.take(MOST_OLD_AUTHORITIES)) {
        if !written.contains(&der) {
            written.push(der);
            pem.extend(b"-----BEGIN CERTIFICATE-----\n");
            pem.extend(BASE64_STANDARD.encode(der).as_bytes().chunks(64).flat_map(|line| line.iter().chain(b"\n")));
            pem.extend(b"-----END CERTIFICATE-----\n");
        }
    }
    Some(pem)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::certificates::issue::issue;

    const DAY: Duration = Duration::from_secs(86_400);

    fn material() -> Material {
        issue("a.b.svc", Timestamp::UNIX_EPOCH + DAY, DAY * 90).unwrap()
    }

    #[test]
    fn renewal_is_due_after_two_thirds_of_the_lifetime() {
        let parsed = Parsed::new(material(), "a.b.svc").unwrap();
        assert!(!parsed.renewal_in(Timestamp::UNIX_EPOCH + DAY * 60).is_zero());
        assert!(parsed.renewal_in(Timestamp::UNIX_EPOCH + DAY * 61).is_zero());
    }

    #[test]
    fn unusable_material_is_refused_with_the_cause() {
        let error = |material, host| Parsed::new(material, host).err().unwrap().to_string();
        assert_eq!(error(material(), "other.b.svc"), "tls.crt is not for other.b.svc");
        assert_eq!(
            error(Material { key: material().key, ..material() }, "a.b.svc"),
            "tls.key is not the key of tls.crt"
        );
        assert_eq!(
            error(Material { key: b"-----BEGIN MARKED".into(), ..material() }, "a.b.svc"),
            "tls.key holds no PEM private key"
        );
        assert_eq!(error(Material::default(), "a.b.svc"), "tls.crt holds no PEM certificate");
    }

    #[test]
    fn the_old_ca_stays_until_it_is_time_to_prune() {
        let (old, new) = (material().ca, certificates(&material().ca));
        let both = bundle(&new, &[&old, &old], false).unwrap();
        assert_eq!(certificates(&both), [new.clone(), certificates(&old)].concat());
        assert_eq!(bundle(&new, &[&both, &both], false), None);
        assert!(bundle(&new, &[&both, b""], false).is_some());
        assert_eq!(certificates(&bundle(&new, &[&both], true).unwrap()), new);
        assert_eq!(bundle(&[], &[&old], true), None);
    }
}
