use std::num::NonZeroUsize;

use super::login_queue::*;
use super::*;
use crate::access::RabbitAlgorithm;

const RIGHT: &str = "test12";

struct Rig {
    queue: LoginQueue<&'static str>,
    now: Instant,
    user: Arc<User>,
}

impl Rig {
    fn new() -> Self {
        let hash =
            PasswordHash::of_rabbitmq(RabbitAlgorithm::Sha256, "kI3GCqW5JLMJa4iX1lo7X4D6XbYqlLgxIs30+P6tENUV2POR");
        let user = Arc::new(User { password_hash: hash.ok(), ..User::new("ann") });
        Self { queue: LoginQueue::new([0; 32]), now: Instant::now(), user }
    }

    /// Submits a login, with its name as the recipient of the reply.
    fn submit(&mut self, from: u8, name: &'static str, password: &str) {
        let (from, password) = ([10, 0, 0, from].into(), Password::new(password.as_bytes()).unwrap());
        let user = (name == "ann").then(|| self.user.clone());
        self.queue.submit(
            self.now,
            LoginRequest { from, name: name.into(), user, password, is_connection: true },
            name,
        );
    }

    /// Runs up to `most` checks, and says how many there were.
    fn check(&mut self, lane: Lane, most: usize) -> usize {
        let mut run = || self.queue.next_check(self.now, lane).map(|it| self.queue.checked(self.now, it.key, it.run()));
        (0..most).map_while(|_| run()).count()
    }

    fn answers(&mut self, after: Duration) -> Vec<(&'static str, Result<Admission, LoginError>)> {
        self.now += after;
        std::iter::from_fn(|| self.queue.next_reply(self.now)).collect()
    }

    fn errors(&mut self, after: Duration) -> Vec<Option<LoginError>> {
        self.answers(after).into_iter().map(|(_, outcome)| outcome.err()).collect()
    }
}

#[test]
fn many_logins_with_one_password_take_one_check_and_later_ones_none() {
    let mut rig = Rig::new();
    (0..100).for_each(|from| rig.submit(from, "ann", RIGHT));
    assert_eq!(rig.check(Lane::Trusted, 9), 1);
    rig.submit(0, "ann", RIGHT);
    assert_eq!(rig.errors(Duration::ZERO), vec![None; 101]);
}

#[test]
fn a_password_that_was_right_is_checked_again_once_the_user_has_changed() {
    for change in [|user: &mut User| user.disabled = true, |user: &mut User| user.password_hash = None] {
        let mut rig = Rig::new();
        rig.submit(0, "ann", RIGHT);
        rig.check(Lane::Trusted, 1);
        change(Arc::make_mut(&mut rig.user));
        rig.submit(0, "ann", RIGHT);
        assert_eq!(rig.check(Lane::Trusted, 9), 1);
        assert_eq!(rig.errors(REFUSAL_DELAY), [None, Some(LoginError::Wrong)]);
    }
}

#[test]
fn an_unknown_user_and_a_wrong_password_get_the_same_answer_at_the_same_time() {
    let mut rig = Rig::new();
    ["ann", "bob"].into_iter().for_each(|name| rig.submit(0, name, "wrong"));
    assert_eq!(rig.check(Lane::Trusted, 9), 2);
    assert_eq!(rig.errors(REFUSAL_DELAY - Duration::from_millis(1)), []);
    assert_eq!(rig.errors(Duration::from_millis(1)), vec![Some(LoginError::Wrong); 2]);
}

#[test]
fn a_source_that_keeps_failing_is_slowed_but_not_shut_out_and_holds_up_no_other() {
    let mut rig = Rig::new();
    (0..100).for_each(|guess| rig.submit(1, "ann", &guess.to_string()));
    assert_eq!(rig.check(Lane::Trusted, 100), MAX_FAILURES as usize);
    rig.submit(2, "ann", RIGHT);
    assert_eq!(rig.check(Lane::Trusted, 100), 1);
    assert_eq!(rig.errors(Duration::ZERO), [None]);

    rig.submit(1, "ann", RIGHT);
    assert!(!rig.errors(SUSPECT_DELAY / 2).contains(&None));
    assert!(rig.errors(SUSPECT_DELAY / 2).contains(&None));

    assert_eq!(rig.check(Lane::Suspect, 100), 100 - MAX_FAILURES as usize);
    rig.answers(FAILURE_WINDOW);
    rig.submit(1, "ann", RIGHT);
    assert_eq!(rig.errors(Duration::ZERO), [None]);
}

#[test]
fn guesses_at_one_name_do_not_hold_up_another_from_the_same_source() {
    let mut rig = Rig::new();
    (0..100).for_each(|guess| rig.submit(1, "bob", &guess.to_string()));
    rig.submit(1, "ann", RIGHT);
    rig.check(Lane::Trusted, 2);
    assert_eq!(rig.errors(Duration::ZERO), [None]);
}

#[test]
fn logins_that_wait_are_bounded_in_number_and_time() {
    let mut rig = Rig::new();
    (0..=MAX_WAITING).for_each(|guess| rig.submit(1, "ann", &guess.to_string()));
    assert_eq!(rig.errors(REFUSAL_DELAY), [Some(LoginError::Busy)]);
    assert_eq!(rig.errors(QUEUE_TIMEOUT), vec![Some(LoginError::Busy); MAX_WAITING]);
    assert_eq!((rig.queue.next_deadline(), rig.check(Lane::Trusted, 1)), (None, 0));
}

#[test]
fn a_user_at_its_cap_gets_in_again_once_a_seat_is_free() {
    let mut rig = Rig::new();
    Arc::make_mut(&mut rig.user).max_connections = NonZeroUsize::new(2);
    (0..3).for_each(|_| rig.submit(0, "ann", RIGHT));
    rig.check(Lane::Trusted, 1);
    let mut answers = rig.answers(Duration::ZERO);
    assert_eq!(answers.pop().unwrap().1.err(), Some(LoginError::TooManyConnections(2)));
    assert!(answers.pop().unwrap().1.is_ok());
    (0..2).for_each(|_| rig.submit(0, "ann", RIGHT));
    assert_eq!(rig.answers(Duration::ZERO).iter().map(|it| it.1.is_ok()).collect::<Vec<_>>(), [true, false]);
}
