//! `caloris describe` and `caloris call`, as real processes.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;
use std::process::Command;

use caloris::{
    Bytes, Config, Engine, Provider, Receiver, RemoteBulk, RemoteStream, Request, Rpc, Sender, raw,
};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

#[derive(Serialize, Deserialize)]
struct Entry {
    path: String,
    sizes: Vec<u16>,
    kind: Kind,
    owner: Option<(u128, f32)>,
    blocks: BTreeMap<i8, bool>,
}

#[derive(Serialize, Deserialize)]
enum Kind {
    File,
    Link { to: String },
}

fn server(config: Config) -> caloris::Result<Engine> {
    let engine = Engine::listen_with("tcp://127.0.0.1", config.progress_thread(true))?;
    let pool = engine.buffer_pool(&[(4, 1 << 16)])?;
    engine.handle(Rpc::new("echo").evolving(), |entry: Entry| entry)?;
    engine.handle(Rpc::new("negate").at(Provider(7)), |number: f64| -number)?;
    engine.handle(Rpc::new("reverse"), |bytes: Bytes| {
        (bytes.len(), Vec::from_iter(bytes.iter().rev().copied()))
    })?;
    engine.handle_raw(&raw::Rpc::new("plain"), raw::Handler::inline(|_| Ok(vec![].into())))?;
    let copy = async |request: Request, (from, to): (RemoteBulk, RemoteBulk)| {
        let bytes = request.pull(&from, vec![0u8; from.len() as usize]).await?;
        Ok(request.push(&to, bytes).await?.len())
    };
    engine.handle_async(Rpc::new("copy"), copy)?;
    engine.handle_async(Rpc::new("lend"), async |request: Request, len: usize| {
        let exposed = request.engine().expose(vec![7u8; len])?;
        let remote = exposed.remote();
        request.keep(exposed);
        Ok(remote)
    })?;
    let buffers = pool.clone();
    let upload = async move |request: Request, stream: RemoteStream| {
        let (mut chunks, mut sum) = (request.pull_chunks(&stream, &buffers), 0);
        while let Some(chunk) = chunks.next().await? {
            sum += chunk.iter().map(|byte| u64::from(*byte)).sum::<u64>();
        }
        Ok(sum)
    };
    engine.handle_async(Rpc::new("upload"), upload)?;
    let download = async move |request: Request, stream: RemoteStream| {
        let mut chunks = request.push_chunks(&stream, &pool);
        let mut chunk = chunks.buffer(3).await?;
        chunk.truncate(3);
        chunk.copy_from_slice(b"abc");
        chunks.push(chunk).await?;
        chunks.finish().await
    };
    engine.handle_async(Rpc::new("download"), download)?;
    Ok(engine)
}

/// What it printed, to stdout if it succeeds and to stderr otherwise.
fn run(engine: &Engine, folder: &Path, verb: &str, arguments: &[&str]) -> Result<String, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_caloris"));
    command.args([verb, engine.address().unwrap(), "--timeout", "1m"]).args(arguments);
    let (output, text) = (command.current_dir(folder).output().unwrap(), String::from_utf8);
    match output.status.code() {
        Some(0) => Ok(text(output.stdout).unwrap().trim_end().into()),
        Some(1) => Err(text(output.stderr).unwrap()),
        _ => panic!("{output:?}"),
    }
}

#[test]
fn describe_prints_the_types_unless_that_is_not_allowed() {
    let (engine, here) = (server(Config::default()).unwrap(), Path::new("."));
    let text = run(&engine, here, "describe", &[]).unwrap();
    for part in [
        "echo (provider 0, evolving)\n  takes Entry {\n      path: String,\n",
        "negate (provider 7)\n  takes f64\n  returns f64",
        "takes (RemoteBulk, RemoteBulk)",
        "`plain` has no shapes",
    ] {
        assert!(text.contains(part), "{text}");
    }
    let json = run(&engine, here, "describe", &["--json"]).unwrap();
    let all: Vec<Value> = serde_json::from_str(&json).unwrap();
    let reverse = all.iter().find(|rpc| rpc["name"] == "reverse").unwrap();
    assert_eq!(reverse["reply"], json!({"tuple": ["u64", {"seq": "u8"}]}));

    let closed = server(Config::default().allow_info(false)).unwrap();
    for (verb, arguments) in [("describe", &[][..]), ("call", &["caloris.ping", "1"])] {
        assert!(run(&closed, here, verb, arguments).unwrap_err().contains("`allow_info` is off"));
    }
}

#[test]
fn call_takes_and_prints_json_and_names_what_is_wrong() {
    let engine = server(Config::default()).unwrap();
    let call = |arguments: &[&str]| run(&engine, Path::new("."), "call", arguments);
    let entry = r#"{"path":"é\u202e","sizes":[1,2],"kind":{"Link":{"to":"b"}},"owner":[5,0.1],"blocks":{"-1":true}}"#;
    assert_eq!(call(&["echo", entry]).unwrap(), entry);
    let huge = entry.replace("[5,", &format!("[\"{}\",", u128::MAX));
    assert!(call(&["echo", &huge]).unwrap().contains(&u128::MAX.to_string()));
    assert_eq!(call(&["negate", "-2", "--provider", "7"]).unwrap(), "2.0");
    assert_eq!(call(&["negate", "\"inf\"", "--provider", "7"]).unwrap(), "\"-inf\"");

    for (from, to, says) in [
        ("[1,2]", "[1,70000]", "at `sizes[1]`: expected `u16`, but got the integer 70000"),
        (r#""to":"b""#, r#""to":3"#, "at `kind.Link.to`: expected `String`"),
        ("Link", "Lnk", "no variant `Lnk`, only `File`, `Link`"),
        ("sizes", "size", "no field `size`"),
        (r#""sizes":[1,2],"#, "", "the field `sizes` is missing"),
        ("{\"path", "{path", "not JSON"),
    ] {
        let complaint = call(&["echo", &entry.replace(from, to)]).unwrap_err();
        assert!(complaint.contains(says), "{complaint}");
    }
    assert!(call(&["negate", "1"]).unwrap_err().contains("--provider, as one of 7"));
    assert!(call(&["nothing"]).unwrap_err().contains("has no RPC `nothing`"));
    assert!(call(&["plain"]).unwrap_err().contains("has no shapes"));
}

#[test]
fn call_reads_and_saves_files() {
    let (engine, folder) = (server(Config::default()).unwrap(), tempfile::tempdir().unwrap());
    let call = |arguments: &[&str]| run(&engine, folder.path(), "call", arguments);
    let saved = || std::fs::read(folder.path().join("out")).unwrap();
    let data = Vec::from_iter((0..300_000u32).map(|index| (index % 251) as u8));
    std::fs::write(folder.path().join("in"), &data).unwrap();

    assert_eq!(call(&["reverse", "\"ab\""]).unwrap(), "[2,[98,97]]");
    assert_eq!(call(&["reverse", "@in", "--save", "out"]).unwrap(), r#"[300000,"@out"]"#);
    assert!(saved().iter().eq(data.iter().rev()));
    assert_eq!(call(&["copy", r#"["@in", 300000]"#, "--save", "out"]).unwrap(), "300000");
    assert!(saved() == data);
    assert_eq!(call(&["lend", "9"]).unwrap(), r#"{"len":9}"#);
    call(&["lend", "3000000", "--save", "out"]).unwrap();
    assert!(saved() == vec![7; 3_000_000]);
    let sum: u64 = data.iter().map(|byte| u64::from(*byte)).sum();
    assert_eq!(call(&["upload", "@in"]).unwrap(), sum.to_string());
    call(&["download", "--save", "out"]).unwrap();
    assert_eq!(saved(), b"abc");

    for (arguments, says) in [
        (&["reverse", "@absent"][..], "absent: No such file"),
        (&["copy", r#"["@in", 5]"#], "the handler failed"),
        (&["copy", "[true, 5]"], "at `[0]`: expected \"@PATH\""),
        (&["caloris.ping", "4"], "the reply has no bytes: 4"),
    ] {
        let complaint = call(&[arguments, &["--save", "out"]].concat()).unwrap_err();
        assert!(complaint.contains(says), "{complaint}");
    }
    assert!(saved() == b"abc" && std::fs::read_dir(&folder).unwrap().count() == 2);
}

#[test]
fn call_sends_metadata_and_relays_a_channel() {
    let engine = server(Config::default()).unwrap();
    let add = async |request: Request, base: u32, mut sums: Sender<u32>, mut all: Receiver<u8>| {
        let bonus: u32 = request.metadata("bonus").unwrap().parse().unwrap();
        while let Some(number) = all.recv().await? {
            sums.send(&(base + bonus + u32::from(number))).await?;
        }
        Ok(())
    };
    engine.handle_channel(Rpc::new("add"), add).unwrap();
    let call = |input: &[u8]| {
        let (reader, mut writer) = std::io::pipe().unwrap();
        writer.write_all(input).map(|()| drop(writer)).unwrap();
        let mut command = Command::new(env!("CARGO_BIN_EXE_caloris"));
        command.args(["call", engine.address().unwrap(), "add", "100", "--timeout", "1m"]);
        command.args(["--metadata", "bonus=20"]).stdin(reader).output().unwrap()
    };
    assert_eq!(call(b"1\r\n\n2").stdout, b"121\n122\n");
    let complaint = String::from_utf8(call(b"1\n300\n").stderr).unwrap();
    assert!(complaint.contains("line 2 of the input") && complaint.contains("`u8`"), "{complaint}");
}

#[test]
fn call_keeps_every_digit_and_what_a_saved_file_was() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let (engine, folder) = (server(Config::default()).unwrap(), tempfile::tempdir().unwrap());
    let call = |arguments: &[&str]| run(&engine, folder.path(), "call", arguments);
    let negated = call(&["negate", "0.9452706955539223", "--provider", "7"]);
    assert_eq!(negated.unwrap(), "-0.9452706955539223");

    let (file, link) = (folder.path().join("file"), folder.path().join("link"));
    std::fs::write(&file, "old").unwrap();
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    symlink("file", &link).unwrap();
    call(&["download", "null", "--save", "link"]).unwrap();
    assert!(link.is_symlink() && std::fs::read(&file).unwrap() == b"abc");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o640);

    engine.handle(Rpc::new("two"), |_: (RemoteStream, RemoteStream)| ()).unwrap();
    assert!(call(&["two", r#"["@file","@file"]"#]).unwrap_err().contains("only one stream"));
}
