//! Names the shared library.

fn main() {
    // It is not Mercury's name, so that a program that was built against Mercury cannot load it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libmercury-caloris.so.1");
    println!("cargo::rerun-if-changed=build.rs");
}
