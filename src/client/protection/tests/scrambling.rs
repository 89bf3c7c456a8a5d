use super::*;
use crate::address::{Channel, Subject};

const ID: KeyId = KeyId([1, 2, 3, 4]);

fn subject(text: &str) -> Subject<'_> {
    Subject::new(text).unwrap()
}

#[test]
fn the_documented_vector_holds_both_ways() {
    let (orders, sealed) = (subject("orders.new"), vector("scrambled"));
    assert_eq!(seal::seal(&keys(), orders.into(), b"buy 100 ACME", nonce()), sealed);
    assert_eq!(keys().unscramble(orders, &sealed).unwrap(), b"buy 100 ACME");
}

#[test]
fn no_alteration_opens() {
    for altered in alterations(&vector("scrambled")) {
        assert!(keys().unscramble(subject("orders.new"), &altered).is_err(), "{altered:02x?}");
    }
}

#[test]
fn each_fault_is_named() {
    let sealed = keys().scramble(subject("news"), b"text");
    let error = |keys: &str, to, payload: &[u8]| keys.parse::<Keys>().unwrap().unscramble(subject(to), payload).err();
    assert_eq!(error(KEY, "news", b"text"), Some(OpenError::NotSealed));
    assert_eq!(error(KEY, "news.a", &sealed), Some(OpenError::NotAuthentic(ID)));
    assert_eq!(error(&KEY.replace("1f", "20"), "news", &sealed), Some(OpenError::NotAuthentic(ID)));
    assert_eq!(error(&format!("f{}", &KEY[1..]), "news", &sealed), Some(OpenError::UnknownKey(ID)));
    assert_eq!(error(KEY, "news", &sealed[..47]), Some(OpenError::Damaged));
    assert_eq!(error(KEY, "news", b"\xc0CS\x02"), Some(OpenError::Version(2)));
}

#[test]
fn a_subject_and_a_channel_with_the_same_bytes_do_not_stand_in_for_each_other() {
    let mut sealed = keys().scramble(subject("news"), b"text");
    sealed[..3].copy_from_slice(&seal::CHANNEL_MARK);
    let channel = "news".parse::<Channel>().unwrap();
    assert_eq!(seal::open(Some(&keys()), channel.into(), &sealed), Err(OpenError::NotAuthentic(ID)));
}

#[test]
fn the_first_key_seals_with_a_new_nonce_each_time() {
    let both: Keys = format!("{KEY}\n{}", Keys::generate()).parse().unwrap();
    let [first, second] = [(); 2].map(|()| both.scramble(subject("a"), b"same"));
    assert_eq!(first[4..8], ID.0);
    assert_ne!(first[8..32], second[8..32]);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn what_is_scrambled_opens_whole(name in r"[a-z電]{1,4}(\.[a-z]{1,4}){0,3}", payload: Vec<u8>, nonce: [u8; 24]) {
        let sealed = seal::seal(&keys(), subject(&name).into(), &payload, nonce);
        prop_assert_eq!(sealed.len(), payload.len() + 48);
        prop_assert_eq!(keys().unscramble(subject(&name), &sealed), Ok(payload));
    }

    #[test]
    fn noise_behind_any_part_of_a_right_start_is_an_error(start in 0..=32usize, noise: Vec<u8>) {
        let payload = [&vector("scrambled")[..start], &noise].concat();
        prop_assert!(keys().unscramble(subject("orders.new"), &payload).is_err());
    }
}
