//! Saved results, and what is made of them. The files in `format-1` stay as they are for good.

use std::fs;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::{Value, json};

use crate::alone;
use crate::support::command::{Ended, KEY, run, spinwire};

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/perf/format-1/{name}.json"))
}

fn saved(name: &str) -> Value {
    serde_json::from_slice(&fs::read(sample(name)).unwrap()).unwrap()
}

/// Sets the saved latency against what `change` makes of it.
fn diff(flags: &str, change: impl FnOnce(&mut Value)) -> Ended {
    let mut after = saved("latency");
    change(&mut after);
    diff_with_file(flags, after.to_string().as_bytes())
}

fn diff_with_file(flags: &str, after: &[u8]) -> Ended {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, after).unwrap();
    run(spinwire(&format!("perf diff {flags}")).arg(sample("latency")).arg(file.path()))
}

fn each_round(result: &mut Value, change: impl FnMut(&mut Value)) {
    result["rounds"].as_array_mut().unwrap().iter_mut().for_each(change);
}

fn scaled(factor: f64) -> impl FnOnce(&mut Value) {
    move |result| {
        each_round(result, |it| it["figure"] = json!(it["figure"].as_f64().unwrap() * factor))
    }
}

#[test]
fn a_run_saves_its_host_settings_and_samples_but_not_the_key() {
    let _turn = alone();
    let folder = tempfile::tempdir().unwrap();
    let mut command = spinwire(
        "perf latency --floor --duration 250ms --json --hdr-log run.hlog --report run.html --plot run.svg",
    );
    let text = run(command.env("SPINWIRE_RING_SIZE", "512k").current_dir(&folder)).text();
    let read = |name| fs::read_to_string(folder.path().join(name)).unwrap();
    let report: Value = serde_json::from_str(&text).unwrap();
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    assert!(report["format"] == 1 && report["host"]["kernel"] == kernel.trim(), "{report}");
    assert_eq!(report["settings"]["ring_size"], "512KiB");
    assert!(report["clock"]["read_ns"].as_f64().unwrap() > 0.0);
    assert!(!text.contains(KEY) && !read("run.html").contains(KEY));
    assert!(read("run.html").contains(&read("run.svg")));

    let log = read("run.hlog");
    let entries: Vec<_> = IntervalLogIterator::new(log.as_bytes()).map(Result::unwrap).collect();
    assert!(matches!(entries[0], LogEntry::StartTime(_)), "{log}");
    for (tag, series) in [(None, &report), (Some("floor"), &report["floor"])] {
        let mut all = Histogram::<u64>::new(3).unwrap();
        for entry in &entries {
            if let LogEntry::Interval(interval) = entry
                && interval.tag().map(|tag| tag.as_str()) == tag
            {
                let bytes = BASE64_STANDARD.decode(interval.encoded_histogram()).unwrap();
                all += Deserializer::new().deserialize::<u64, _>(&mut &bytes[..]).unwrap();
            }
        }
        assert_eq!(
            [&series["samples"], &series["p99_ns"]],
            [all.len(), all.value_at_percentile(99.0)]
        );
    }

    fs::write(folder.path().join("run.json"), text).unwrap();
    let shown = run(spinwire("perf show run.json").current_dir(&folder)).text();
    assert!(shown.contains(&format!("{} samples", report["samples"])), "{shown}");
}

#[test]
fn a_page_has_each_kind_of_plot_and_keeps_text_as_text() {
    const MARKUP: &str = "<script>&\"é\u{1b}";
    let folder = tempfile::tempdir().unwrap();
    let (mut odd, name) = (saved("latency"), format!("{MARKUP}.json"));
    odd["host"]["processor"] = MARKUP.into();
    odd["link"] = MARKUP.into();
    fs::write(folder.path().join(&name), odd.to_string()).unwrap();
    let mut command = spinwire("perf show --report page.html");
    command.arg(name).args(["sizes", "rates"].map(sample)).current_dir(&folder);
    assert!(!run(&mut command).text().contains('\u{1b}'));

    let page = fs::read_to_string(folder.path().join("page.html")).unwrap();
    let page = roxmltree::Document::parse(page.strip_prefix("<!DOCTYPE html>").unwrap()).unwrap();
    let has = |element: &str, words: &str| {
        let mut found = page.descendants().filter(|node| node.tag_name().name() == element);
        found.any(|node| node.text().unwrap_or_default().contains(words))
    };
    for title in ["Latency by percentile", "Size sweep of bandwidth", "Latency against throughput"]
    {
        assert!(has("text", title), "{title}");
    }
    assert!(["text", "h2", "td"].iter().all(|element| has(element, "<script>&\"é")));
    assert!(!has("script", ""));
    assert!(
        !page.descendants().any(|node| node.has_attribute("src") || node.has_attribute("href"))
    );
}

#[test]
fn a_change_beyond_the_noise_gets_a_verdict() {
    for (factor, code, verdict) in [(1.01, 0, "same"), (2.0, 1, "worse"), (0.5, 0, "better")] {
        let ended = diff("--json", scaled(factor));
        let report: Value = serde_json::from_slice(&ended.output).unwrap();
        assert!(ended.code == Some(code) && report["verdict"] == verdict, "{report}");
        assert!((report["changes"][0]["change"].as_f64().unwrap() + 1.0 - factor).abs() < 0.005);
    }
    let text = diff("", |after| after["settings"]["idle"] = "park".into()).text();
    assert!(text.contains("idle differs: spin, then park") && text.contains("no change"), "{text}");
}

#[test]
fn a_result_says_whether_it_was_encrypted_and_an_old_one_was_not() {
    let _turn = alone();
    for (link, setting, encrypted) in
        [("udp", "auto", true), ("udp", "false", false), ("shm", "true", false)]
    {
        let mut command = spinwire(&format!("perf latency --duration 1ms --json --link {link}"));
        assert_eq!(run(command.env("SPINWIRE_ENCRYPTION", setting)).json()["encrypted"], encrypted);
    }
    let text = diff("", |after| after["encrypted"] = true.into()).text();
    assert!(text.contains("encrypted differs: false, then true"), "{text}");
}

#[test]
fn a_fact_of_either_host_is_not_hidden_by_a_setting_of_its_name() {
    let text = diff("", |after| {
        after["host"]["huge_pages"] = "[never]".into();
        after["other_end"] = json!({"host": {"name": "far"}, "settings": {"name": "auto"}});
    })
    .text();
    for words in ["host.huge_pages differs: ", "then [never]", "other_end.host.name differs: none"]
    {
        assert!(text.contains(words), "{text}");
    }
}

#[test]
fn rounds_at_another_speed_are_not_compared() {
    let ended = diff("", |after| each_round(after, |it| it["cache_line_ns"] = json!([20, 300])));
    assert_eq!(ended.code, Some(1));
    assert!(String::from_utf8(ended.output).unwrap().contains("no verdict"));
}

#[test]
fn unlike_work_and_foreign_files_are_refused() {
    for (key, value, words) in [
        (
            "size",
            json!(64),
            "over shm, 8 B, and the second is latency, active messages over shm, 64 B",
        ),
        ("link", json!("udp"), "cannot be compared"),
        ("api", json!("tag"), "tagged messages"),
        ("format", json!(2), "use a newer spinwire"),
        ("format", json!(null), "`format` is missing"),
        ("histogram", json!("lost"), "`histogram` is missing or damaged"),
        ("sweep", json!([]), "has 0 steps"),
    ] {
        diff("", |after| after[key] = value).assert_fails(2, words);
    }
    diff_with_file("", &fs::read(sample("rates")).unwrap()).assert_fails(2, "the second is load");
    diff_with_file("", b"latency, active messages").assert_fails(2, "spinwire perf --json");
}

#[test]
fn a_result_reads_the_same_after_an_editor_has_saved_it() {
    let text = format!("\u{feff}{:#}\n", saved("latency")).replace('\n', "\r\n");
    let wide: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [text.as_bytes(), &wide] {
        assert_eq!(diff_with_file("", bytes).text(), diff("", |_| ()).text());
    }
}
