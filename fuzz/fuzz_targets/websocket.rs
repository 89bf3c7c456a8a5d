//! WebSocket frames: cuts make no difference, little is held, and each end reads what the other writes.
#![no_main]

use corecast::transport::websocket::{Dial, Ending, Frames, Role};

const MAX_HELD: usize = 8192;

fn read(role: Role, input: &[u8], cut: usize) -> (Vec<u8>, Option<Ending>) {
    let (mut frames, mut data) = (Frames::new(role), Vec::new());
    for part in input.to_vec().chunks_mut(cut) {
        let len = frames.receive(part);
        data.extend(&part[..len]);
        assert!(frames.held_bytes() <= MAX_HELD);
    }
    (data, frames.ending())
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for (role, peer) in [(Role::Server, Role::Client), (Role::Client, Role::Server)] {
        let (whole, cut) = (read(role, input, usize::MAX), read(role, input, 1 + input.len() % 7));
        assert_eq!(whole.1, cut.1);
        // Bad text is refused by the piece, so more of it may have passed when the pieces are smaller.
        assert!(whole.0 == cut.0 || matches!(whole.1, Some(Ending::Failed(_))) && cut.0.starts_with(&whole.0));

        let mut wrapped = Vec::new();
        Frames::new(peer).wrap(input, &mut wrapped);
        assert_eq!(read(role, &wrapped, 5), (input.into(), None));
    }
    // The answer to a handshake depends on a random key, so no input is one.
    assert!(!matches!(Dial::new("a", "/").0.receive(input), Ok(Some(_))));
});
