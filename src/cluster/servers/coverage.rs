//! Whether refgate can probe every API server, and how long it looks for one that it cannot.

use crate::model::verdict::evidence::Coverage;
use std::time::Duration;

/// At most 5 connections a second.
pub const PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// It is gentle, because a balancer admits a new server only some time after that has its Lease.
const GROWTH: f32 = 1.15;
/// How long Pods wait for a search. Its 25 connections miss one of three servers about once in 25,000 times.
const PATIENCE: Duration = Duration::from_secs(5);
/// A server with an address of its own has a Lease before it has the address, and for up to 35 s afterwards.
const LEASE_OUTLIVES_ADDRESS: Duration = Duration::from_secs(45);

/// What is known at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Census {
    /// `None` where the Leases cannot be counted.
    pub servers: Option<usize>,
    /// Those that answer, or have not been silent for long.
    pub addresses: usize,
    pub left_out: usize,
    /// The servers that a connection is held to.
    pub found: usize,
    /// Whether two servers have been found at one of the addresses.
    pub is_shared: bool,
}

impl Census {
    /// Whether each address is a server, and there is no other.
    pub fn is_direct(&self) -> bool {
        !self.is_shared && self.servers.is_some_and(|servers| servers <= self.addresses)
    }

    pub fn covered(&self) -> usize {
        if self.is_direct() { self.addresses } else { self.found }
    }

    /// Where the servers cannot be counted, there may always be one more.
    pub fn missing(&self) -> usize {
        if self.is_direct() { 0 } else { self.servers.map_or(1, |servers| servers.saturating_sub(self.found)) }
    }
}

#[derive(Default)]
pub struct Search {
    /// How many servers an earlier search has failed to find. No Pod waits for those again.
    given_up_on: usize,
    /// On the present search. Time in which refgate had no network says nothing, and is not counted.
    spent: Duration,
    /// Since every server was last covered.
    short_for: Duration,
    was_direct: bool,
    pause: Duration,
}

impl Search {
    pub fn coverage(&self, census: &Census) -> Coverage {
        // Where servers have had addresses of their own, one more Lease is far more likely a restart than a balancer.
        let is_in_passing = self.was_direct && !census.is_shared;
        match census.missing() {
            0 if census.is_direct() && census.left_out > 0 => Coverage::Partial,
            0 => Coverage::Full,
            _ if is_in_passing && (census.left_out > 0 || census.servers.is_none()) => Coverage::Partial,
            _ if is_in_passing && self.short_for < LEASE_OUTLIVES_ADDRESS => Coverage::Full,
            missing if missing > self.given_up_on && !is_in_passing => Coverage::Searching,
            _ => Coverage::Partial,
        }
    }

    /// Returns whether another connection is due, when the last was opened this long ago.
    pub fn is_due(&mut self, census: &Census, since_last: Duration) -> bool {
        let missing = census.missing();
        // One server at one address may just as well be behind a balancer.
        self.was_direct |= census.is_direct() && census.addresses > 1;
        if missing <= self.given_up_on {
            self.given_up_on = missing;
            self.spent = Duration::ZERO;
        } else {
            self.pause = PAUSE;
        }
        if missing == 0 {
            self.short_for = Duration::ZERO;
        }
        missing > 0 && since_last >= self.pause
    }

    /// Counts a time in which the search went on, and the network worked.
    pub fn spend(&mut self, census: &Census, time: Duration) {
        self.short_for += time;
        if census.missing() > self.given_up_on {
            self.spent += time;
        }
        if self.spent >= PATIENCE {
            self.give_up(census);
        }
    }

    pub fn note_connection(&mut self) {
        self.pause = self.pause.mul_f32(GROWTH).clamp(PAUSE, LONGEST_PAUSE);
    }

    pub fn give_up(&mut self, census: &Census) {
        self.given_up_on = census.missing();
        self.spent = Duration::ZERO;
    }

    /// A server has started, and may be the one that was given up on.
    pub fn start_afresh(&mut self) {
        self.given_up_on = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn balanced(servers: usize, found: usize) -> Census {
        Census { servers: Some(servers), addresses: 1, found, is_shared: found > 1, ..Census::default() }
    }

    fn direct(servers: usize, addresses: usize) -> Census {
        Census { servers: Some(servers), addresses, ..Census::default() }
    }

    /// Searches in vain for this many seconds. Returns the number of connections, and for how long Pods waited.
    fn play(search: &mut Search, census: Census, seconds: u32) -> (usize, Duration) {
        let (mut connections, mut waited, mut since_last) = (0, Duration::ZERO, LONGEST_PAUSE);
        for _ in 0..seconds * 5 {
            if search.coverage(&census) == Coverage::Searching {
                waited += PAUSE;
            }
            if search.is_due(&census, since_last) {
                search.note_connection();
                (connections, since_last) = (connections + 1, Duration::ZERO);
            }
            search.spend(&census, PAUSE);
            since_last += PAUSE;
        }
        (connections, waited)
    }

    #[test]
    fn a_server_that_cannot_be_found_holds_pods_once_and_is_then_looked_for_ever_more_rarely() {
        let mut search = Search::default();
        let (connections, waited) = play(&mut search, balanced(2, 1), 600);
        assert!((40..90).contains(&connections), "{connections}");
        assert_eq!((waited, search.coverage(&balanced(2, 1))), (PATIENCE, Coverage::Partial));
        assert_eq!(play(&mut search, balanced(2, 2), 600), (0, Duration::ZERO));
        assert_eq!(search.coverage(&balanced(2, 2)), Coverage::Full);
    }

    #[test]
    fn a_connection_that_is_lost_or_a_server_that_starts_is_waited_for_again() {
        let mut search = Search::default();
        play(&mut search, balanced(3, 2), 60);
        assert_eq!(search.coverage(&Census { found: 1, ..balanced(3, 2) }), Coverage::Searching);
        assert_eq!(search.coverage(&balanced(3, 2)), Coverage::Partial);
        search.start_afresh();
        assert_eq!(play(&mut search, balanced(3, 2), 60).1, PATIENCE);
    }

    #[test]
    fn a_lease_without_an_address_holds_nothing_where_servers_have_had_their_own() {
        let mut search = Search::default();
        assert_eq!(play(&mut search, direct(2, 2), 60), (0, Duration::ZERO));
        assert_eq!(play(&mut search, direct(3, 2), 35).1, Duration::ZERO);
        assert_eq!(search.coverage(&direct(3, 2)), Coverage::Full);
        assert_eq!(play(&mut search, direct(3, 2), 35).1, Duration::ZERO);
        assert_eq!(search.coverage(&direct(3, 2)), Coverage::Partial);
    }

    #[test]
    fn coverage_is_partial_where_the_servers_cannot_be_counted_or_one_is_left_out() {
        for census in [Census { servers: None, found: 2, ..direct(0, 2) }, Census { left_out: 1, ..direct(2, 1) }] {
            let mut search = Search::default();
            assert_eq!(play(&mut search, census, 60).1, PATIENCE);
            assert_eq!(search.coverage(&census), Coverage::Partial);
        }
    }

    #[test]
    fn a_second_server_is_waited_for_where_there_has_been_one_address() {
        let mut search = Search::default();
        play(&mut search, direct(1, 1), 60);
        assert_eq!(play(&mut search, balanced(2, 1), 10).1, PATIENCE);
        assert_eq!(search.coverage(&balanced(2, 1)), Coverage::Partial);
    }

    #[test]
    fn a_shared_address_is_never_taken_for_a_server_again() {
        let census = Census { found: 0, is_shared: true, ..balanced(1, 0) };
        assert_eq!(Search::default().coverage(&census), Coverage::Searching);
    }
}
