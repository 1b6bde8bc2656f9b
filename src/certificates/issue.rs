//! Makes a CA and one certificate signed by it. The CA's key is then dropped, so there is none to steal.

use crate::cluster::write::tls::Material;
use jiff::Timestamp;
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair,
    KeyUsagePurpose,
};
use std::time::{Duration, SystemTime};

/// For an API server whose clock is behind.
const MOST_BACKDATING: Duration = Duration::from_secs(3600);

pub fn issue(host: &str, now: Timestamp, lifetime: Duration) -> anyhow::Result<Material> {
    let params = |names: Vec<String>, common_name: String| {
        let mut params = CertificateParams::new(names)?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = SystemTime::from(now.checked_sub(MOST_BACKDATING.min(lifetime / 10))?).into();
        params.not_after = SystemTime::from(now.checked_add(lifetime)?).into();
        anyhow::Ok(params)
    };
    let mut authority = params(Vec::new(), format!("refgate CA {}", now.as_millisecond()))?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;

    let mut leaf = params(vec![host.to_owned()], "refgate".into())?;
    leaf.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    leaf.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    leaf.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    let certificate = leaf.signed_by(&key, &authority)?;
    Ok(Material { ca: authority.pem().into(), certificate: certificate.pem().into(), key: key.serialize_pem().into() })
}
