//! Packs files as a one-layer image archive, so that no registry is needed.

use crate::tools::{architecture, sha256};
use anyhow::Result;
use serde_json::json;
use tar::{Builder, EntryType, Header};

pub enum Entry {
    File(Vec<u8>),
    Link(&'static str),
}

fn pack(entries: Vec<(String, Entry)>) -> Result<Vec<u8>> {
    let mut archive = Builder::new(Vec::new());
    for (path, entry) in entries {
        let mut header = Header::new_gnu();
        header.set_mode(0o755);
        header.set_size(0);
        match entry {
            Entry::File(bytes) => {
                header.set_size(bytes.len() as u64);
                archive.append_data(&mut header, path, &bytes[..])?;
            }
            Entry::Link(target) => {
                header.set_entry_type(EntryType::Symlink);
                archive.append_link(&mut header, path, target)?;
            }
        }
    }
    Ok(archive.into_inner()?)
}

pub fn archive(name: &str, entrypoint: &[&str], user: &str, entries: Vec<(String, Entry)>) -> Result<Vec<u8>> {
    let layer = pack(entries)?;
    let config = json!({
        "architecture": architecture(),
        "os": "linux",
        "config": {"Entrypoint": entrypoint, "User": user, "Env": ["PATH=/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [format!("sha256:{}", sha256(&layer))]},
    });
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    let files = [
        ("layer.tar", layer),
        ("config.json", config.to_string().into()),
        ("manifest.json", manifest.to_string().into()),
    ];
    pack(files.into_iter().map(|(path, bytes)| (path.into(), Entry::File(bytes))).collect())
}
