use super::pack::{Contents, capacity, is_pack};
use super::*;
use crate::address::Channel;

const MAX: usize = 1 << 20;

fn news() -> Channel {
    "news".parse().unwrap()
}

fn packed(payloads: &[impl AsRef<[u8]>], keys: Option<&Keys>) -> Vec<u8> {
    let mut contents = Contents::default();
    payloads.iter().for_each(|payload| contents.push(payload.as_ref()));
    contents.pack(news(), keys)
}

fn open(pack: &[u8], keys: Option<&Keys>, max: usize) -> Result<Vec<Vec<u8>>, OpenError> {
    pack::open(news(), keys, pack, max).map(|payloads| payloads.map(Vec::from).collect())
}

/// Makes a pack with a right checksum, whatever is in it.
fn made_up(len: u32, block: &[u8]) -> Vec<u8> {
    let (start, len) = (&b"\xc0CP\x01"[..], len.to_le_bytes());
    let crc = crc32c::crc32c(&[start, &len, block].concat());
    [start, &crc.to_le_bytes(), &len, block].concat()
}

#[test]
fn the_documented_vectors_hold() {
    let payloads = ["ACME 101.5", "", "ACME 101.75 up"].map(Vec::from).to_vec();
    let contents = vector("contents");
    assert_eq!(open(&made_up(contents.len() as u32, &lz4_flex::compress(&contents)), None, MAX).unwrap(), payloads);
    assert_eq!(open(&vector("pack"), None, MAX).unwrap(), payloads);
    assert_eq!(open(&vector("sealed pack"), Some(&keys()), MAX).unwrap(), payloads);
    assert_eq!(seal::seal(&keys(), news().into(), &vector("pack"), nonce()), vector("sealed pack"));
}

#[test]
fn no_alteration_opens_or_passes_as_a_plain_payload() {
    for altered in alterations(&vector("pack")) {
        assert!(open(&altered, None, MAX).is_err(), "{altered:02x?}");
        assert!(is_pack(&altered) || altered.len() < 4, "{altered:02x?}");
    }
    for altered in alterations(&vector("sealed pack")) {
        assert!(open(&altered, Some(&keys()), MAX).is_err(), "{altered:02x?}");
    }
}

#[test]
fn text_is_no_pack_however_close_its_start() {
    assert!(["", "CP", "TCP\x01 is a protocol", "ACCEPTED, and more"].iter().all(|text| !is_pack(text.as_bytes())));
}

#[test]
fn a_sealed_pack_needs_its_key_and_its_channel_and_a_key_needs_a_sealed_pack() {
    let (sealed, id) = (vector("sealed pack"), KeyId([1, 2, 3, 4]));
    assert!(is_pack(&sealed));
    assert_eq!(open(&sealed, None, MAX), Err(OpenError::UnknownKey(id)));
    let moved = pack::open("olds".parse().unwrap(), Some(&keys()), &sealed, MAX);
    assert_eq!(moved.unwrap_err(), OpenError::NotAuthentic(id));
    assert_eq!(open(&vector("pack"), Some(&keys()), MAX), Err(OpenError::NotSealed));
}

#[test]
fn a_pack_is_refused_by_the_length_that_it_claims() {
    let zeros = packed(&[vec![0; 9996]], None);
    assert_eq!(open(&zeros, None, 10_000).unwrap(), [vec![0; 9996]]);
    assert_eq!(open(&zeros, None, 9999), Err(OpenError::TooLarge { len: 10_000, max: 9999 }));
    assert_eq!(open(&made_up(u32::MAX, b""), None, MAX), Err(OpenError::TooLarge { len: u32::MAX as usize, max: MAX }));
    for false_length in [0, 9999, 10_001, MAX as u32] {
        assert_eq!(open(&made_up(false_length, &zeros[12..]), None, MAX), Err(OpenError::Damaged));
    }
}

#[test]
fn only_a_pack_of_one_payload_may_be_more_than_full() {
    let count = |payloads| open(&packed(&vec![b""; payloads], None), None, MAX).map(|opened| opened.len());
    assert_eq!((count(16_384), count(16_385)), (Ok(16_384), Err(OpenError::Damaged)));
}

#[test]
fn the_most_compressible_pack_still_opens() {
    let payload = vec![0; MAX - 4];
    assert!(open(&packed(&[&payload], None), None, MAX).unwrap() == [payload]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn payloads_come_out_as_they_went_in(
        payloads in vec(prop_oneof![any::<Vec<u8>>(), vec(0..2u8, 0..300)], 1..20),
        is_sealed: bool,
    ) {
        let keys = is_sealed.then(keys);
        let pack = packed(&payloads, keys.as_ref());
        prop_assert!(is_pack(&pack));
        prop_assert_eq!(open(&pack, keys.as_ref(), MAX), Ok(payloads));
    }

    #[test]
    fn a_full_pack_of_noise_is_within_the_limit(max in 90..5000usize, seed: u64) {
        let mut noise = vec![0; capacity(max) - 4];
        fastrand::Rng::with_seed(seed).fill(&mut noise);
        prop_assert!(packed(&[noise], Some(&keys())).len() <= max);
    }

    #[test]
    fn any_contents_are_refused_or_accounted_for_to_the_byte(contents in vec(prop_oneof![4 => Just(0), 1 => 0..6u8], 0..24)) {
        match open(&made_up(contents.len() as u32, &lz4_flex::compress(&contents)), None, MAX) {
            Ok(payloads) => prop_assert_eq!(payloads.iter().map(|it| 4 + it.len()).sum::<usize>(), contents.len()),
            Err(error) => prop_assert_eq!(error, OpenError::Damaged),
        }
    }

    #[test]
    fn any_block_is_refused_or_keeps_to_its_length(len in 0..40u32, block in vec(prop_oneof![Just(0), any::<u8>()], 0..24)) {
        match open(&made_up(len, &block), None, MAX) {
            Ok(payloads) => prop_assert_eq!(payloads.iter().map(|it| 4 + it.len()).sum::<usize>(), len as usize),
            Err(error) => prop_assert_eq!(error, OpenError::Damaged),
        }
    }
}
