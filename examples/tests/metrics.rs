//! The `metrics` example, as a scraper sees it.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

#[test]
fn promtool_finds_no_fault_in_what_is_served() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_metrics"));
    let mut server = command.arg("127.0.0.1:0").stdout(Stdio::piped()).spawn().unwrap();
    let url = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let scrape = || {
        let mut socket = TcpStream::connect(url.split('/').nth(2).unwrap())?;
        socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: here\r\n\r\n")?;
        std::io::read_to_string(socket)
    };
    let page = scrape();
    server.kill().and_then(|()| server.wait()).unwrap();
    let text = page.as_ref().unwrap().split_once("\r\n\r\n").unwrap().1;
    for line in [
        r#"caloris_request_run_seconds_count{rpc="nap",provider="0"} 5"#,
        r#"caloris_call_duration_seconds_bucket{rpc="nap",provider="0",le="+Inf"} 5"#,
        r#"caloris_buffer_pool_free_buffers{pool="0",size="65536"} 4"#,
    ] {
        assert!(text.lines().any(|found| found == line), "{text}");
    }

    let mut command = Command::new("promtool");
    let Ok(mut check) = command.args(["check", "metrics"]).stdin(Stdio::piped()).spawn() else {
        return caloris_testing::backends::skip("promtool is not installed");
    };
    check.stdin.take().unwrap().write_all(text.as_bytes()).unwrap();
    assert!(check.wait().unwrap().success());
}
