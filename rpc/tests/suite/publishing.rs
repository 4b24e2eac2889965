//! The file through which a server tells its address.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{PermissionsExt, symlink};

use caloris::Engine;

#[test]
fn an_address_is_published_through_links_and_into_pipes() {
    let (folder, engine) = (tempfile::tempdir().unwrap(), Engine::listen("sm").unwrap());
    let [link, second, file] =
        ["link", "below/second", "below/file"].map(|it| folder.path().join(it));
    let line = format!("{}\n", engine.address().unwrap());
    std::fs::create_dir(folder.path().join("below")).unwrap();
    symlink("below/second", &link).and_then(|()| symlink("file", &second)).unwrap();
    engine.publish_address(&link).unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o600)).unwrap();
    engine.publish_address(&link).unwrap();
    assert!(link.is_symlink() && second.is_symlink());
    assert_eq!(std::fs::read_to_string(&file).unwrap(), line);
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(folder.path().join("below").read_dir().unwrap().count(), 2);

    let (reader, writer) = std::io::pipe().unwrap();
    engine.publish_address(format!("/dev/fd/{}", writer.as_raw_fd())).unwrap();
    assert_eq!(BufReader::new(reader).lines().next().unwrap().unwrap(), line.trim());
}

#[test]
fn a_log_behind_a_descriptor_is_added_to_and_not_replaced() {
    let (mut log, engine) =
        (tempfile::NamedTempFile::new().unwrap(), Engine::listen("sm").unwrap());
    writeln!(log, "earlier").unwrap();
    engine.publish_address(format!("/dev/fd/{}", log.as_raw_fd())).unwrap();
    let expected = format!("earlier\n{}\n", engine.address().unwrap());
    assert_eq!(std::fs::read_to_string(log.path()).unwrap(), expected);
}
