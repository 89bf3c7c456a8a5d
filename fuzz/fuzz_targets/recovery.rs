//! Recovery of a log with damaged bytes: it refuses and removes nothing, or it invents nothing.
#![no_main]

use std::time::Duration;

use corecast::address::Subject;
use corecast::log::Disk;
use corecast::message::{Choices, Draft};
use corecast::protocol::Protocol;
use corecast::wire::native::encode_publish;
use corecast_fuzz::cluster::{self, Cluster};
use corecast_fuzz::disk::FakeDisk;
use corecast_fuzz::{script, steps};

const MESSAGES: usize = 4;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let disk = FakeDisk::default();
    let mut cluster = Cluster::new(&disk, 1);
    let client = cluster.connect(0, Protocol::Native, script::hello(Protocol::Native));
    let choices = Choices::default().with_queue(true).with_persistent(true);
    for _ in 0..MESSAGES {
        let draft = Draft { choices, ..Draft::new(Subject::new("a").unwrap(), b"payload") };
        encode_publish(&draft, &mut cluster.clients[client].to_broker);
        cluster.wait(Duration::from_secs(1));
    }
    assert!(cluster.hang_up());

    let logs = disk.list("logs-1").unwrap().into_iter().map(|name| format!("logs-1/{name}"));
    let files: Vec<_> = logs.chain(["state".into()]).collect();
    let mut is_damaged = false;
    for (file, step) in steps(input) {
        let Some((&offset, new)) = step.split_first_chunk() else { continue };
        let mut state = disk.state();
        let bytes = state.bytes(&files[usize::from(file) % files.len()]);
        let offset = usize::from(u16::from_le_bytes(offset)) % bytes.len();
        bytes[offset..].iter_mut().zip(new).for_each(|(old, new)| *old = *new);
        is_damaged = true;
    }

    let used = disk.state().used();
    let recover = || cluster::open(&disk, 1).map(|opened| opened.stores[0].backlogs.message_count());
    match recover() {
        Ok(count) => {
            assert!(count == MESSAGES || is_damaged && count < MESSAGES);
            assert_eq!(recover().unwrap(), count, "a second start finds the same");
        }
        Err(_) => assert!(is_damaged && disk.state().used() == used),
    }
});
