//! The manual's links, and the commands that it names.

use crate::support::*;
use anyhow::{Context, Result};
use std::{fs, path::Path, process::Command};

fn has_heading(page: &str, anchor: &str) -> bool {
    let titles = page.lines().filter_map(|line| Some(line.strip_prefix('#')?.trim_start_matches('#').trim()));
    titles
        .map(|title| {
            title.to_lowercase().replace(' ', "-").replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
        })
        .any(|title| title == anchor)
}

#[test]
fn every_link_leads_to_a_page_and_a_heading_that_exist() -> Result<()> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (mut links, mut broken) = (0, Vec::new());
    for entry in fs::read_dir(root)?.chain(fs::read_dir(root.join("docs"))?) {
        let page = entry?.path();
        if page.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let text = fs::read_to_string(&page)?;
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|it| !it.contains("://"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() || !(anchor.is_empty() || has_heading(&fs::read_to_string(target)?, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
            links += 1;
        }
    }
    assert!(links > 50 && broken.is_empty(), "{broken:#?}");
    Ok(())
}

#[test]
fn the_page_of_commands_names_each_one_in_the_help() -> Result<()> {
    let help = String::from_utf8(Command::new(env!("CARGO_BIN_EXE_refgate")).arg("--help").output()?.stdout)?;
    let listed = help.split_once("Commands:\n").context("no commands")?.1.lines();
    let page = repository_file("docs/commands.md")?;
    for command in listed.map_while(|line| line.split_whitespace().next()).filter(|command| *command != "help") {
        assert!(page.contains(&format!("refgate {command}")), "{command}");
    }
    Ok(())
}
