//! Writing a file that other processes are waiting for.

use std::path::{Path, PathBuf};
use std::{fs, io};

/// As many as Linux follows.
const MAX_LINKS: usize = 40;

/// Replaces the file that `path` leads to in one step, by way of a draft beside it.
pub(super) fn write_whole(path: &Path, draft_name: &str, text: &str) -> io::Result<()> {
    let permissions = match fs::metadata(path) {
        Ok(old) if old.is_file() => Some(old.permissions()),
        Ok(_) => return fs::write(path, text),
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => None,
        Err(cause) => return Err(cause),
    };
    let target = follow_links(path);
    let draft = target.with_file_name(draft_name);
    fs::write(&draft, text)
        .and_then(|()| permissions.map_or(Ok(()), |old| fs::set_permissions(&draft, old)))
        .and_then(|()| fs::rename(&draft, target))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

/// Unlike `canonicalize`, it needs no file at the end.
fn follow_links(path: &Path) -> PathBuf {
    let next = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    std::iter::successors(Some(path.into()), next).take(MAX_LINKS + 1).last().unwrap_or_default()
}
