//! Writing a file so that it is replaced whole or not at all.

use std::fs::{self, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::buffer::spare_capacity;
use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use signal_hook::low_level::emulate_default_handler;
use tempfile::NamedTempFile;

pub enum Output {
    /// A device or a pipe is written as it is.
    Direct(File),
    /// A file gets its name only when it is whole.
    Draft { file: NamedTempFile, target: PathBuf },
}

impl Output {
    pub fn create(path: &Path) -> io::Result<Self> {
        let old = match path.metadata() {
            Ok(old) if !old.is_file() => return File::create(path).map(Self::Direct),
            Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
            old => old.ok(),
        };
        // Unlike `canonicalize`, this follows a link to a file that does not exist yet.
        let mut target = std::path::absolute(path)?;
        while let Ok(next) = target.read_link() {
            target = target.with_file_name(next);
        }

        // NFS has no unnamed files (`O_TMPFILE`), so the draft has a name and a signal removes it.
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        let file = tempfile::Builder::new()
            .permissions(Permissions::from_mode(if old.is_some() { 0o600 } else { 0o666 }))
            .tempfile_in(target.with_file_name("."))?;
        let draft = file.path().to_owned();
        std::thread::Builder::new().spawn(move || {
            for signal in &mut signals {
                let _ = fs::remove_file(&draft);
                let _ = emulate_default_handler(signal);
            }
        })?;
        if let Some(old) = old {
            copy_permissions(&target, &old, file.as_file())?;
        }
        Ok(Self::Draft { file, target })
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Direct(file) => file,
            Self::Draft { file, .. } => file.as_file(),
        }
    }

    pub fn commit(self) -> io::Result<()> {
        if let Self::Draft { file, target } = self {
            file.persist(target)?;
        }
        Ok(())
    }
}

fn copy_permissions(from: &Path, old: &Metadata, to: &File) -> io::Result<()> {
    const ACL: &str = "system.posix_acl_access";
    let mut acl = Vec::with_capacity(64 << 10);
    match getxattr(from, ACL, spare_capacity(&mut acl)) {
        Ok(_) => fsetxattr(to, ACL, &acl, XattrFlags::empty())?,
        // The draft may have inherited one from its directory.
        Err(_) => _ = fremovexattr(to, ACL),
    }
    // What one group was allowed must not go to another.
    let kept = if fchown(to, None, Some(old.gid())).is_ok() { 0o777 } else { 0o707 };
    to.set_permissions(Permissions::from_mode(old.mode() & kept))?;
    // Only root may give a file away.
    let _ = fchown(to, Some(old.uid()), None);
    Ok(())
}
