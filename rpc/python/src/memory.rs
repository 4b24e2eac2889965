//! Python's memory as caloris's, with no copy, and library buffers as Python's.
//!
//! Python code can write to memory while a transfer moves it, as two threads can to any array. The bytes
//! are then mixed, but nothing here depends on their values, and the memory stays allocated.

use std::ffi::c_int;
use std::ptr::NonNull;

use caloris::{Engine, MemoryError, RawMemory, SharedBuffer};
use parking_lot::Mutex;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyBufferError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::slice::PySliceIndices;
use pyo3::types::{PyMemoryView, PySlice, PyWeakrefReference};
use pyo3::{ffi, intern};

use crate::error::OrRaise;

/// Names memory that a peer has exposed. Pull from it or push to it; `len` and slices count bytes.
#[pyclass(frozen, module = "caloris")]
pub struct RemoteBulk(pub caloris::RemoteBulk);

/// Zeroed memory of the library's, which peers on `sm` read fastest. It has the buffer protocol, so
/// `numpy.frombuffer` views it as an array. A forked child lacks it, and must not touch such views.
#[pyclass(frozen, module = "caloris")]
pub struct Buffer {
    shared: SharedBuffer,
    /// Where `shared` lies, taken while it was still this one's alone.
    bytes: RawMemory,
    process: u32,
}

/// Memory that peers can reach until this is closed. Pass it where a `RemoteBulk` is expected.
#[pyclass(frozen, module = "caloris")]
pub struct Exposure {
    remote: caloris::RemoteBulk,
    take_back: Mutex<Option<TakeBack>>,
}

type TakeBack = Box<dyn FnOnce() -> caloris::Result<()> + Send>;

/// The bytes of a Python object, which cannot be resized or freed while this lives.
struct View {
    bytes: NonNull<[u8]>,
    /// A `memoryview` of each object down to the owner, since an array need not hold one of its base.
    /// And a weak reference to each: NumPy resizes an array that has exported its memory if it is told
    /// not to check, but never one that has a weak reference.
    _keepers: Vec<Py<PyAny>>,
}

// SAFETY: it is an address, and references that PyO3 lets any thread drop.
unsafe impl Send for View {}

/// What is only read.
pub enum Source {
    Raw(RawMemory),
    Library(SharedBuffer),
}

fn holds_objects(format: &[u8]) -> bool {
    // Every second part is the name of a field.
    format.split(|byte| *byte == b':').step_by(2).any(|part| part.contains(&b'O'))
}

impl View {
    /// With the object that owns the memory.
    fn of<'py>(
        object: &Bound<'py, PyAny>,
        is_written: bool,
    ) -> PyResult<(Self, Bound<'py, PyAny>)> {
        let (py, mut owner) = (object.py(), PyMemoryView::from(object)?.into_any());
        let flat = match owner.getattr(intern!(py, "ndim"))?.extract::<usize>()? {
            0 => owner.call_method1(intern!(py, "cast"), ("B",))?,
            _ => owner.clone(),
        };
        let buffer = PyUntypedBuffer::get(&flat)?;
        let complaint = match () {
            _ if !buffer.is_c_contiguous() => {
                "is not contiguous; `numpy.ascontiguousarray` copies it"
            }
            _ if is_written && buffer.readonly() => "is read-only, and would be written to",
            _ if holds_objects(buffer.format().to_bytes()) => {
                "holds Python objects, not plain bytes"
            }
            _ => "",
        };
        if !complaint.is_empty() {
            return Err(PyValueError::new_err(format!("the memory {complaint}")));
        }
        let start = NonNull::new(buffer.buf_ptr().cast()).unwrap_or(NonNull::dangling());
        let mut keepers = vec![flat.unbind()];
        // The chain is short, unless an attribute of that name means something else.
        for _ in 0..32 {
            let name = if owner.is_instance_of::<PyMemoryView>() { "obj" } else { "base" };
            let Some(next) = owner.getattr_opt(name)?.filter(|it| !it.is_none()) else { break };
            keepers.extend(PyWeakrefReference::new(&next).map(|it| it.into_any().unbind()));
            keepers.extend(PyMemoryView::from(&next).map(|it| it.into_any().unbind()));
            owner = next;
        }
        let bytes = NonNull::slice_from_raw_parts(start, buffer.len_bytes());
        Ok((Self { bytes, _keepers: keepers }, owner))
    }

    fn into_raw(self, owner: &Bound<'_, PyAny>) -> PyResult<RawMemory> {
        let is_mapped = owner.is_instance(&owner.py().import("mmap")?.getattr("mmap")?)?;
        let raw = if is_mapped { RawMemory::mapped } else { RawMemory::new };
        // SAFETY: the view keeps the bytes allocated, and was checked to be writable if it is made a
        // destination. Races with Python code are as the module's comment says.
        Ok(unsafe { raw(self.bytes, self) })
    }
}

impl Source {
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (view, owner) = View::of(object, false)?;
        Ok(match owner.cast::<Buffer>().ok().and_then(|buffer| buffer.get().part(view.bytes)) {
            Some(part) => Self::Library(part),
            None => Self::Raw(view.into_raw(&owner)?),
        })
    }
}

/// What is written to. It is raw, so that no provider in software can go on writing after a failure.
pub fn destination(object: &Bound<'_, PyAny>) -> PyResult<RawMemory> {
    let (view, owner) = View::of(object, true)?;
    view.into_raw(&owner)
}

impl Buffer {
    pub fn new(mut buffer: caloris::Buffer) -> Self {
        let start = NonNull::from(&mut buffer[..]);
        let shared = buffer.freeze();
        // SAFETY: the clone keeps the bytes allocated. Python writes to them through this, beneath
        // `shared`, which transfers only copy from; see the module's comment on races.
        let bytes = unsafe { RawMemory::new(start, shared.clone()) };
        Self { shared, bytes, process: std::process::id() }
    }

    fn part(&self, bytes: NonNull<[u8]>) -> Option<SharedBuffer> {
        let start = bytes.addr().get().checked_sub(self.bytes.as_ptr().addr().get())?;
        let end = start + bytes.len();
        (end <= self.__len__()).then(|| self.shared.slice(start..end))
    }
}

#[pymethods]
impl Buffer {
    fn __len__(&self) -> usize {
        self.bytes.as_ptr().len()
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = this.get().bytes.as_ptr();
        if this.get().process != std::process::id() {
            return Err(PyBufferError::new_err(
                "a forked child lacks its parent's library buffers",
            ));
        }
        // SAFETY: Python passes a view to fill, which then holds a reference to the bytes' owner.
        let status = unsafe {
            let (start, len) = (bytes.as_ptr().cast(), bytes.len() as isize);
            ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, len, 0, flags)
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

impl Exposure {
    pub fn readable(engine: &Engine, memory: Source) -> caloris::Result<Self> {
        fn expose<M: caloris::Memory>(engine: &Engine, memory: M) -> caloris::Result<Exposure> {
            let exposed = engine.expose(memory)?;
            Ok(Exposure::new(exposed.remote(), move || Ok(exposed.take_back())))
        }
        match memory {
            Source::Raw(memory) => expose(engine, memory),
            Source::Library(memory) => expose(engine, memory),
        }
    }

    pub fn writable(engine: &Engine, memory: RawMemory) -> caloris::Result<Self> {
        let exposed = engine.expose_mut(memory)?;
        Ok(Self::new(exposed.remote(), move || exposed.take_back()))
    }

    fn new<M: caloris::Memory>(
        remote: caloris::RemoteBulk,
        take_back: impl FnOnce() -> Result<M, MemoryError<M>> + Send + 'static,
    ) -> Self {
        let take_back: TakeBack = Box::new(|| Ok(take_back().map(drop)?));
        // Python can still write to the memory, and a pull has to see that.
        Self { remote: remote.without_snapshot(), take_back: Mutex::new(Some(take_back)) }
    }
}

#[pymethods]
impl Exposure {
    /// The descriptor to send to peers.
    #[getter]
    pub fn remote(&self) -> RemoteBulk {
        RemoteBulk(self.remote.clone())
    }

    /// Revokes it. No transfer writes to the memory afterwards. Raises if a push ended half-way.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let take_back = self.take_back.lock().take();
        take_back.map_or(Ok(()), |take_back| py.detach(take_back).or_raise(py))
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// What has ended the block is worth more than the damage that came of it.
    fn __exit__(
        &self,
        kind: Bound<'_, PyAny>,
        _error: Py<PyAny>,
        _traceback: Py<PyAny>,
    ) -> PyResult<()> {
        self.close(kind.py()).or_else(|why| if kind.is_none() { Err(why) } else { Ok(()) })
    }
}

#[pymethods]
impl RemoteBulk {
    /// Whether it may be pushed to.
    #[getter]
    fn is_writable(&self) -> bool {
        self.0.is_writable()
    }

    fn __len__(&self) -> usize {
        self.0.len().min(isize::MAX as u64) as usize
    }

    fn __getitem__(&self, range: Bound<'_, PySlice>) -> PyResult<Self> {
        let PySliceIndices { start, slicelength, step, .. } =
            range.indices(self.__len__() as isize)?;
        let part =
            (step == 1).then(|| self.0.slice(start as u64..start as u64 + slicelength as u64));
        part.flatten()
            .map(Self)
            .ok_or_else(|| PyValueError::new_err("a descriptor's slice has no step"))
    }

    fn __repr__(&self) -> String {
        format!("<RemoteBulk of {} bytes>", self.0.len())
    }
}
