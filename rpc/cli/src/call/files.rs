//! The files that a call's bytes come from, and the one that they are saved to.

use std::collections::HashMap;
use std::fs::{File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use caloris::raw::{Dynamic, Shape};
use caloris::{
    Bytes, Engine, Error, ErrorKind, Exposed, ExposedMut, Printable, RemoteStream, Result,
};
use tempfile::NamedTempFile;

pub enum Stream {
    Upload(File),
    Download(File),
}

pub struct Files<'a> {
    pub engine: &'a Engine,
    /// It takes its name only after the call has succeeded, so a failure overwrites nothing.
    output: Option<(NamedTempFile, &'a Path)>,
    /// What has been read of each, since a pipe gives that only once.
    contents: HashMap<String, Bytes>,
    sources: Vec<Exposed<Bytes>>,
    /// Files that the server may change, and room for it to push to.
    changeable: Vec<ExposedMut<Vec<u8>>>,
    rooms: Vec<ExposedMut<caloris::Buffer>>,
    /// The stream that the arguments ask for, and later its descriptor.
    pub stream: Option<Stream>,
    descriptor: Option<RemoteStream>,
    has_opened_stream: bool,
    is_downloading: bool,
}

fn unreadable(path: &str, cause: std::io::Error) -> Error {
    Error::refused(ErrorKind::Io, format_args!("{path}: {cause}"))
}

/// Where a link leads, so that saving keeps the link.
fn resolved(path: &Path) -> PathBuf {
    let next = |path: &PathBuf| Some(path.with_file_name(path.read_link().ok()?));
    std::iter::successors(Some(path.to_owned()), next).take(40).last().unwrap_or_default()
}

fn expected(what: &str) -> Error {
    Error::refused(ErrorKind::TypeMismatch, format_args!("expected {what}"))
}

impl<'a> Files<'a> {
    pub fn new(engine: &'a Engine, save: Option<&'a Path>) -> anyhow::Result<Self> {
        let beside = |path: &'a Path| {
            ensure!(!path.exists() || path.is_file(), "it is not a regular file");
            let (target, old) = (resolved(path), path.metadata().map(|it| it.permissions()));
            let mode = old.as_ref().map_or(0o666, |_| 0o600);
            let draft = tempfile::Builder::new()
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(target.parent().context("it names no file")?)?;
            old.into_iter().try_for_each(|old| draft.as_file().set_permissions(old))?;
            Ok((draft, path))
        };
        let output =
            save.map(|path| beside(path).with_context(|| cannot_save(path))).transpose()?;
        let (contents, sources, changeable, rooms, stream, descriptor) = Default::default();
        Ok(Self {
            engine,
            output,
            contents,
            sources,
            changeable,
            rooms,
            stream,
            descriptor,
            has_opened_stream: false,
            is_downloading: false,
        })
    }

    fn read(&mut self, path: &str) -> Result<Bytes> {
        if !self.contents.contains_key(path) {
            let bytes = std::fs::read(path).map_err(|cause| unreadable(path, cause))?;
            self.contents.insert(path.into(), bytes.into());
        }
        Ok(self.contents[path].clone())
    }

    /// Prepares to fill the same value again, now that its stream has a descriptor.
    pub fn restart_with(&mut self, stream: RemoteStream) {
        (self.sources, self.changeable, self.rooms) = Default::default();
        self.descriptor = Some(stream);
    }

    /// Puts bytes or a descriptor in the place of a part that stands for those.
    pub fn fill(&mut self, shape: &Shape, part: Dynamic) -> Result<Dynamic> {
        let path = if let Dynamic::Str(text) = &part { text.strip_prefix('@') } else { None };
        match (shape, &part) {
            _ if shape.is_remote_bulk() => self.expose(path, &part),
            _ if shape == Shape::of::<RemoteStream>()?.unnamed() => self.open_stream(path, &part),
            (Shape::Seq(element), Dynamic::Str(text)) if **element == Shape::U8 => {
                let bytes = path.map_or_else(|| Ok(text.clone().into()), |it| self.read(it))?;
                Ok(Dynamic::Numbers(Shape::U8, bytes))
            }
            _ => Ok(part),
        }
    }

    fn expose(&mut self, path: Option<&str>, part: &Dynamic) -> Result<Dynamic> {
        let engine = self.engine;
        let remote = match (path.map(|path| self.read(path)).transpose()?, part, &self.output) {
            (Some(bytes), _, None) => self.sources.push_mut(engine.expose(bytes)?).remote(),
            (Some(bytes), ..) => {
                self.changeable.push_mut(engine.expose_mut(bytes.into())?).remote()
            }
            (None, Dynamic::Int(len), _) if let Ok(len) = usize::try_from(*len) => {
                self.rooms.push_mut(engine.expose_mut(engine.buffer(len)?)?).remote()
            }
            _ => {
                return Err(expected("\"@PATH\" for a `RemoteBulk`, or a number of bytes of room"));
            }
        };
        Ok(Dynamic::RemoteBulk(remote.into()))
    }

    fn open_stream(&mut self, path: Option<&str>, part: &Dynamic) -> Result<Dynamic> {
        if std::mem::replace(&mut self.has_opened_stream, true) {
            let descriptor = self.descriptor.take().ok_or_else(|| expected("only one stream"))?;
            return Ok(crate::json::to_dynamic(serde_json::json!(descriptor)));
        }
        self.stream = Some(match (path, part, &self.output) {
            (Some(path), ..) => {
                Stream::Upload(File::open(path).map_err(|cause| unreadable(path, cause))?)
            }
            (None, Dynamic::Null, Some((output, _))) => {
                self.is_downloading = true;
                Stream::Download(output.as_file().try_clone()?)
            }
            _ => return Err(expected("\"@PATH\" for a `RemoteStream`, or null with --save")),
        });
        Err(expected("the stream to be opened first"))
    }

    /// Saves the first of these that there is: a download, the rooms, the bytes and descriptors in
    /// `reply`, and the files that were exposed. In `reply`, the file's name takes their place.
    pub fn save(self, reply: &mut Dynamic) -> anyhow::Result<()> {
        let Some((mut output, path)) = self.output else { return Ok(()) };
        let write = || -> anyhow::Result<()> {
            let mut in_reply = Vec::new();
            find_bytes(reply, &mut in_reply);
            if self.is_downloading || !self.rooms.is_empty() {
                for room in self.rooms {
                    output.write_all(&room.take_back().map_err(Error::from)?)?;
                }
            } else if !in_reply.is_empty() {
                for part in in_reply {
                    let name = Dynamic::Str(format!("@{}", path.display()));
                    write_part(self.engine, std::mem::replace(part, name), &mut output)?;
                }
            } else {
                let reply = || crate::json::line(&crate::json::AsJson(reply)).unwrap_or_default();
                ensure!(!self.changeable.is_empty(), "the reply has no bytes: {}", reply().trim());
                for file in self.changeable {
                    output.write_all(&file.take_back().map_err(Error::from)?)?;
                }
            }
            Ok(output.persist(resolved(path)).map(drop)?)
        };
        write().with_context(|| format!("the call has succeeded, but {}", cannot_save(path)))
    }
}

fn cannot_save(path: &Path) -> String {
    format!("cannot save to {}", Printable(path.display()))
}

fn write_part(engine: &Engine, part: Dynamic, output: &mut impl Write) -> Result<()> {
    match part {
        Dynamic::Numbers(_, bytes) => output.write_all(&bytes)?,
        Dynamic::RemoteBulk(remote) => {
            let mut chunks = engine.pull_chunks(&*remote, &engine.buffer_pool(&[(4, 1 << 20)])?);
            while let Some(chunk) = engine.block_on(chunks.next())?? {
                output.write_all(&chunk)?;
            }
        }
        _ => unreachable!("only those are found"),
    }
    Ok(())
}

fn find_bytes<'a>(value: &'a mut Dynamic, found: &mut Vec<&'a mut Dynamic>) {
    match value {
        Dynamic::Numbers(Shape::U8, _) | Dynamic::RemoteBulk(_) => found.push(value),
        Dynamic::Seq(all) | Dynamic::Tuple(all) => {
            all.iter_mut().for_each(|part| find_bytes(part, found))
        }
        Dynamic::Map(all) => all.iter_mut().for_each(|(_, part)| find_bytes(part, found)),
        Dynamic::Struct(all) => all.iter_mut().for_each(|(_, part)| find_bytes(part, found)),
        Dynamic::Variant(_, Some(contents)) => find_bytes(contents, found),
        _ => {}
    }
}
