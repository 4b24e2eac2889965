//! Writing a file that other processes are waiting for.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use rustix::fs::{PROC_SUPER_MAGIC, statfs};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Replaces the file that `path` leads to in one step, by way of a draft beside it. A pipe, a device
/// or an open descriptor, such as `/dev/stdout`, is added to instead.
pub(super) fn write_whole(path: &Path, draft_name: &str, text: &str) -> io::Result<()> {
    let mut chain = links_from(path);
    let permissions = match fs::metadata(path) {
        Ok(old) if old.is_file() && !chain.iter().any(|link| is_descriptor(link)) => {
            Some(old.permissions())
        }
        Ok(_) => return File::options().append(true).open(path)?.write_all(text.as_bytes()),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        Err(cause) => return Err(cause),
    };
    let target = chain.pop().unwrap_or_default();
    let draft = target.with_file_name(draft_name);
    fs::write(&draft, text)
        .and_then(|()| permissions.map_or(Ok(()), |old| fs::set_permissions(&draft, old)))
        .and_then(|()| fs::rename(&draft, target))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// `path`, and where each link leads. Unlike `canonicalize`, it needs no file at the end.
fn links_from(path: &Path) -> Vec<PathBuf> {
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.into()), next).take(MAX_LINKS + 1).collect()
}

fn is_descriptor(link: &Path) -> bool {
    link.parent().is_some_and(|folder| statfs(folder).is_ok_and(|it| it.f_type == PROC_SUPER_MAGIC))
}
