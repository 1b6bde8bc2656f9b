//! Finds or fetches the programs that the cluster is made of. Nothing is installed outside the cache directory.
//!
//! Each comes from the PATH, else from conda-forge where there is a conda client, else from its project's release,
//! checked against the checksum that is published with it.

use anyhow::{Context, Result, bail, ensure};
use std::{
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

pub struct Tool {
    name: &'static str,
    version: String,
    programs: &'static [&'static str],
    packages: &'static [&'static str],
    /// False where the version matters.
    from_path: bool,
}

impl Tool {
    fn new(
        name: &'static str,
        version: &str,
        programs: &'static [&'static str],
        packages: &'static [&'static str],
    ) -> Self {
        Self { name, version: version.into(), programs, packages, from_path: true }
    }

    /// `KUBERNETES_VERSION` chooses another.
    pub fn kubernetes() -> Self {
        let chosen = env::var("KUBERNETES_VERSION").ok().filter(|version| !version.is_empty());
        let programs = &["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];
        let packages = &["kubernetes-server", "kubernetes-node", "kubernetes-client"];
        Self {
            from_path: chosen.is_none(),
            ..Self::new("kubernetes", chosen.as_deref().unwrap_or("1.34.3"), programs, packages)
        }
    }

    /// The newest in conda-forge. The cluster runs it only where no newer one can be had.
    pub fn etcd() -> Self {
        Self::new("etcd", "3.4.16", &["etcd"], &["etcd"])
    }

    pub fn helm() -> Self {
        Self::new("helm", "4.2.0", &["helm"], &["kubernetes-helm"])
    }

    pub fn helm_4() -> Self {
        Self { from_path: false, ..Self::helm() }
    }

    pub fn helm_3() -> Self {
        Self { from_path: false, ..Self::new("helm", "3.19.0", &["helm"], &["kubernetes-helm"]) }
    }

    /// conda-forge has none, so Debian's package takes its place, whatever the version of that.
    pub fn promtool() -> Self {
        Self::new("promtool", "2.42.0", &["promtool"], &[])
    }

    /// The path of one of its programs.
    pub fn program(&self, program: &str) -> Result<PathBuf> {
        if self.from_path && self.programs.iter().all(|program| on_path(program).is_some()) {
            return on_path(program).context("not one of its programs");
        }
        let directory = cached(&format!("{}-{}", self.name, self.version), |directory| {
            match ["micromamba", "mamba", "conda"].into_iter().find_map(on_path) {
                _ if self.packages.is_empty() && on_path("apt-get").is_some() => {
                    // Newer releases have a package of its own for it.
                    unpack_debian(&["promtool"], directory).or_else(|_| unpack_debian(&["prometheus"], directory))?;
                    Ok(std::os::unix::fs::symlink("usr/bin", directory.join("bin"))?)
                }
                Some(conda) if !self.packages.is_empty() => {
                    let packages = self.packages.iter().map(|package| format!("{package}={}", self.version));
                    let arguments =
                        ["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge", "--prefix"];
                    check(Command::new(conda).args(arguments).arg(directory).args(packages))
                }
                _ => self.unpack_release(directory),
            }
        })?;
        Ok(directory.join("bin").join(program))
    }

    fn unpack_release(&self, directory: &Path) -> Result<()> {
        self.releases().iter().try_for_each(|(url, sums)| unpack(url, sums, self.programs, &directory.join("bin")))
    }

    /// Each file to download, and its checksums.
    fn releases(&self) -> Vec<(String, String)> {
        let (version, arch) = (&self.version, architecture());
        let beside = |url: String, suffix: &str| (url.clone(), url + suffix);
        let on_github = |repository: &str, file: String, sums: &str| {
            let release = format!("https://github.com/{repository}/releases/download/v{version}");
            vec![(format!("{release}/{file}"), format!("{release}/{sums}"))]
        };
        match self.name {
            "kubernetes" => {
                let url = |program| format!("https://dl.k8s.io/release/v{version}/bin/linux/{arch}/{program}");
                self.programs.iter().map(|program| beside(url(program), ".sha256")).collect()
            }
            "helm" => vec![beside(format!("https://get.helm.sh/helm-v{version}-linux-{arch}.tar.gz"), ".sha256sum")],
            "etcd" => on_github("etcd-io/etcd", format!("etcd-v{version}-linux-{arch}.tar.gz"), "SHA256SUMS"),
            _ => on_github(
                "prometheus/prometheus",
                format!("prometheus-{version}.linux-{arch}.tar.gz"),
                "sha256sums.txt",
            ),
        }
    }
}

/// The API server trusts the progress requests of this etcd and later ones. With an older one it serves no consistent
/// list from its cache, as it does in real clusters.
const TRUSTED_ETCD: [u32; 3] = [3, 5, 13];

/// Chooses the etcd to run, and says which it is.
pub(crate) fn choose_etcd() -> Result<PathBuf> {
    let is_trusted = |program: &PathBuf| etcd_version(program).is_ok_and(|version| version >= TRUSTED_ETCD);
    let program = match on_path("etcd").filter(is_trusted).map_or_else(fetch_trusted_etcd, Ok) {
        Ok(program) => program,
        Err(error) => {
            eprintln!(
                "Warning: etcd 3.5.13 or later cannot be had, so the API servers will serve no consistent lists from \
                 their caches, unlike those of real clusters: {error:#}"
            );
            Tool::etcd().program("etcd")?
        }
    };
    let [major, minor, patch] = etcd_version(&program)?;
    eprintln!("Using etcd {major}.{minor}.{patch} from {}", program.display());
    Ok(program)
}

/// Debian 13's package comes first, because a machine that reaches nothing else may still reach its own mirror.
fn fetch_trusted_etcd() -> Result<PathBuf> {
    let directory = cached("etcd-3.5", |directory| {
        let from_debian = || {
            unpack_debian_from(Some(&debian_sources("trixie")?), &["etcd-server"], directory)?;
            // It was built for a newer C library than this machine may have.
            etcd_version(&directory.join("usr/bin/etcd"))?;
            anyhow::Ok(std::os::unix::fs::symlink("usr/bin", directory.join("bin"))?)
        };
        from_debian().or_else(|first| {
            let _ = fs::remove_dir_all(directory);
            let release = Tool::new("etcd", "3.5.21", &["etcd"], &[]);
            release.unpack_release(directory).with_context(|| format!("not from Debian 13 ({first:#}), nor from etcd"))
        })
    })?;
    Ok(directory.join("bin/etcd"))
}

/// Before 3.5, etcd refuses to start on arm64 unless it is told that this is known.
pub(crate) fn etcd_command(program: &Path) -> Command {
    let mut command = Command::new(program);
    if architecture() == "arm64" {
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
    }
    command
}

fn etcd_version(program: &Path) -> Result<[u32; 3]> {
    let output = etcd_command(program).arg("--version").output()?;
    parse_etcd_version(&String::from_utf8_lossy(&output.stdout))
        .with_context(|| format!("{} gives no version: {}", program.display(), String::from_utf8_lossy(&output.stderr)))
}

fn parse_etcd_version(output: &str) -> Option<[u32; 3]> {
    let version = output.lines().find_map(|line| line.strip_prefix("etcd Version: "))?;
    let mut numbers = version.trim().split(['.', '-']).map(|number| number.parse().ok());
    Some([numbers.next()??, numbers.next()??, numbers.next()??])
}

/// The machine's own Debian mirror and keys, for another release.
fn debian_sources(suite: &str) -> Result<String> {
    const SOURCES: &str = "/etc/apt/sources.list.d/debian.sources";
    let sources = fs::read_to_string(SOURCES).with_context(|| format!("cannot read {SOURCES}"))?;
    let first = sources.split("\n\n").find(|entry| entry.lines().any(|line| line.starts_with("Suites:")));
    let lines = first.with_context(|| format!("{SOURCES} names no mirror"))?.lines();
    Ok(lines
        .map(|line| if line.starts_with("Suites:") { format!("Suites: {suite}\n") } else { format!("{line}\n") })
        .collect())
}

/// What a node needs beside its kubelet.
pub(crate) struct Runtime {
    /// Holds containerd, ctr and runc.
    pub path: String,
    pub cni: PathBuf,
    pub busybox: PathBuf,
    /// The library that shifts the clock of a process that preloads it.
    pub faketime: PathBuf,
}

/// Unpacked from the distribution's packages. Installing them would also start a containerd on the host.
pub(crate) fn runtime() -> Result<Runtime> {
    let packages = ["containerd", "runc", "containernetworking-plugins", "busybox-static"];
    let root = cached("runtime", |directory| unpack_debian(&packages, directory))?;
    let busybox = ["bin/busybox", "usr/bin/busybox"].iter().map(|path| root.join(path)).find(|path| path.exists());
    let path = format!("{0}/usr/bin:{0}/usr/sbin", root.display());
    let faketime = cached("faketime", |directory| unpack_debian(&["libfaketime"], directory))?;
    Ok(Runtime {
        path,
        faketime: faketime.join(format!("usr/lib/{}-linux-gnu/faketime/libfaketimeMT.so.1", env::consts::ARCH)),
        cni: root.join("usr/lib/cni"),
        busybox: busybox.context("the busybox-static package has no busybox")?,
    })
}

fn unpack_debian(packages: &[&str], directory: &Path) -> Result<()> {
    unpack_debian_from(None, packages, directory)
}

/// `sources` takes the place of the machine's own, for this call only.
fn unpack_debian_from(sources: Option<&str>, packages: &[&str], directory: &Path) -> Result<()> {
    ensure!(on_path("apt-get").is_some(), "it is taken from Debian's or Ubuntu's packages, and there is no apt-get");
    let work = tempfile::tempdir()?;
    fs::create_dir_all(work.path().join("lists/partial"))?;
    let mut private = vec![
        format!("-oDir::State::Lists={}/lists", work.path().display()),
        format!("-oDir::Cache={}", work.path().display()),
    ];
    if let Some(sources) = sources {
        let parts = work.path().join("sources");
        fs::create_dir(&parts)?;
        fs::write(parts.join("other.sources"), sources)?;
        private.extend([
            "-oDir::Etc::SourceList=/dev/null".into(),
            format!("-oDir::Etc::SourceParts={}", parts.display()),
        ]);
    }
    let apt = |arguments: &[&str]| {
        check(
            Command::new("apt-get")
                .current_dir(work.path())
                .args(["-qq", "-oAPT::Sandbox::User=root"])
                .args(&private)
                .args(arguments),
        )
    };
    apt(&["update"])?;
    apt(&[&["download"], packages].concat())?;
    fs::create_dir_all(directory)?;
    let mut packages = fs::read_dir(work.path())?
        .flatten()
        .map(|entry| entry.path())
        .filter(|path| path.extension().is_some_and(|e| e == "deb"));
    packages.try_for_each(|package| check(Command::new("dpkg-deb").arg("-x").arg(package).arg(directory)))
}

pub(crate) fn architecture() -> &'static str {
    if env::consts::ARCH == "aarch64" { "arm64" } else { "amd64" }
}

pub(crate) fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn on_path(program: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|directory| directory.join(program)).find(|path| path.is_file())
}

/// A fetch that was interrupted leaves no mark, and is done again.
fn cached(name: &str, fetch: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from).or_else(|| Some(env::home_dir()?.join(".cache")));
    let directory = cache.context("neither XDG_CACHE_HOME nor HOME is set")?.join("refgate").join(name);
    if !directory.join("complete").exists() {
        eprintln!("Fetching {name} into {} ...", directory.display());
        let _ = fs::remove_dir_all(&directory);
        fetch(&directory).with_context(|| format!("cannot fetch {name}"))?;
        fs::write(directory.join("complete"), "")?;
    }
    Ok(directory)
}

fn check(command: &mut Command) -> Result<()> {
    let output =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {:?}", command.get_program()))?;
    ensure!(
        output.status.success(),
        "{command:?} failed:\n{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

/// Downloads a program, or an archive of them, into `bin`.
fn unpack(url: &str, sums_url: &str, programs: &[&str], bin: &Path) -> Result<()> {
    let work = tempfile::tempdir()?;
    let file = url.rsplit('/').next().unwrap_or_default();
    let download = |url: &str, name: &str| {
        let path = work.path().join(name);
        check(
            Command::new("curl")
                .args(["--fail", "--silent", "--show-error", "--location", "--retry", "3", "--output"])
                .arg(&path)
                .arg(url),
        )?;
        anyhow::Ok(fs::read(path)?)
    };
    let (digest, sums) = (sha256(&download(url, file)?), String::from_utf8(download(sums_url, "sums")?)?);
    let vouches = |line: &str| line.starts_with(&digest) && (line.trim() == digest || line.trim().ends_with(file));
    if !sums.lines().any(vouches) {
        bail!("{url} has the SHA-256 {digest}, which is not the one in {sums_url}");
    }
    if file.ends_with(".tar.gz") {
        check(Command::new("tar").current_dir(work.path()).args(["--strip-components=1", "-xzf", file]))?;
    }
    fs::create_dir_all(bin)?;
    for program in programs.iter().filter(|program| work.path().join(program).is_file()) {
        fs::copy(work.path().join(program), bin.join(program))?;
        fs::set_permissions(bin.join(program), fs::Permissions::from_mode(0o755))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_versions_of_etcd_are_compared_as_numbers() {
        let is_trusted = |output| parse_etcd_version(output).map(|version| version >= TRUSTED_ETCD);
        assert_eq!(is_trusted("etcd Version: 3.5.13\nGit SHA: c9063a0dc\n"), Some(true));
        assert_eq!(is_trusted("etcd Version: 3.6.0-rc.1\n"), Some(true));
        assert_eq!(is_trusted("etcd Version: 3.5.9\n"), Some(false));
        assert_eq!(is_trusted("running etcd on unsupported architecture\netcd Version: 3.4.16\n"), Some(false));
        assert_eq!(is_trusted(""), None);
    }

    #[test]
    fn a_release_is_unpacked_only_if_its_checksum_matches() -> Result<()> {
        let home = tempfile::tempdir()?;
        let at = |name: &str| home.path().join(name);
        fs::create_dir(at("tool-v1"))?;
        fs::write(at("tool-v1/tool"), "program")?;
        check(Command::new("tar").current_dir(home.path()).args(["-czf", "tool.tar.gz", "tool-v1"]))?;
        let url = |name| format!("file://{}", at(name).display());
        let fetch = || unpack(&url("tool.tar.gz"), &url("SUMS"), &["tool"], &at("bin"));

        fs::write(at("SUMS"), format!("{}  tool.tar.gz\n", sha256(b"something else")))?;
        assert!(fetch().unwrap_err().to_string().contains("is not the one") && !at("bin").exists());
        fs::write(at("SUMS"), format!("00  other.tar.gz\n{}  tool.tar.gz\n", sha256(&fs::read(at("tool.tar.gz"))?)))?;
        fetch()?;
        assert_eq!(fs::read_to_string(at("bin/tool"))?, "program");
        Ok(())
    }
}
