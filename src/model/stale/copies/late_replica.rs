//! Each replica counts a Pod's last seconds from when it saw the Pod go, or from its own start. So one may release a
//! Pod to a node that another has not cleared yet, and that must not leave the node marked.
//!
//! In these histories the immutable Secret is deleted at second 29, and its only Pod finishes at 40. A punctual replica
//! releases the next Pod at 45.

use super::Copies;
use crate::model::{
    Version,
    stale::{
        history::{Incarnation, Lingering, Stored, Uid},
        holder::{Holder, NodeWas, Pinned, Trace},
        sighting::Departure,
    },
    testing::{at, secret},
    verdict::evidence::OldCopies,
};
use jiff::{SignedDuration, Timestamp};
use std::sync::Arc;

/// Each second has one write.
fn version(second: i64) -> Version {
    second.to_string().parse().unwrap()
}

fn object(created: i64) -> Incarnation {
    let version = created.to_string();
    Incarnation {
        uid: Uid::of(&version),
        version: version.parse().unwrap(),
        created: at(created),
        immutable: Some(true),
    }
}

fn pinned(object: &Incarnation, node: NodeWas) -> Pinned {
    Pinned::Object { uid: object.uid, version: object.version.clone(), immutable: true, node }
}

fn holder(second: i64, pin: Pinned) -> Holder {
    Holder {
        uid: Uid::of(&second.to_string()),
        name: "p".into(),
        node: "a".into(),
        version: version(second),
        created: at(second),
        bound: at(second),
        grace_ends: None,
        traces: Box::new([(Arc::new(secret("s")), Trace { pin, read_by: Some(second), required: true })]),
    }
}

/// A replica that has marked the node. `successor` is what is stored after the deletion.
fn replica(successor: &Stored, saw_the_pod_go: Option<i64>) -> Copies {
    let (mut copies, data, old) = (Copies::default(), secret("s"), object(10));
    let first = holder(20, pinned(&old, NodeWas::Clean));
    copies.object_seen(&data, old.clone(), at(10));
    copies.pod_seen(first.clone(), at(20));
    let deleted = Incarnation { version: "29".parse().unwrap(), ..old };
    copies.object_deleted(&data, deleted.clone(), at(29));
    copies.left_caches(&data, &deleted.version, at(29));
    successor.object().inspect(|new| copies.object_seen(&data, (*new).clone(), at(30)));
    saw_the_pod_go.inspect(|second| copies.pod_left(first.uid, Departure::Finished, at(*second)));
    copies
}

fn stays_marked(mut copies: Copies, stored: &Stored) -> bool {
    copies.expire(at(60));
    match copies.old_copies(&secret("s"), stored, None, at(60)) {
        OldCopies::On(nodes) => !nodes.is_empty(),
        undecided => panic!("{undecided:?}"),
    }
}

#[test]
fn a_pod_whose_check_found_its_node_clean_ends_the_last_seconds_of_the_mark() {
    for (what, saw_the_pod_go, saw_the_next, node, want) in [
        ("it saw the Pod go late", Some(43), 45, NodeWas::Clean, false),
        ("it lifts the mark late", Some(41), 46, NodeWas::Clean, false),
        ("the next Pod was let go unchecked", Some(43), 45, NodeWas::Unknown, true),
        ("the first Pod is still there", None, 45, NodeWas::Clean, true),
    ] {
        let new = object(30);
        for (pin, stored) in [(pinned(&new, node), Stored::Object(new)), (Pinned::Absent { node }, Stored::Nothing)] {
            let mut copies = replica(&stored, saw_the_pod_go);
            copies.pod_seen(holder(45, pin), at(saw_the_next));
            assert_eq!(stays_marked(copies, &stored), want, "{what}, with {stored:?}");
        }
    }
}

#[test]
fn a_pod_that_found_the_object_absent_says_nothing_of_a_later_one() {
    let mut copies = replica(&Stored::Nothing, Some(43));
    let queued = Holder { created: at(5), ..holder(45, Pinned::Absent { node: NodeWas::Clean }) };
    copies.pod_seen(queued, at(45));
    assert!(stays_marked(copies, &Stored::Nothing));
}

#[test]
fn after_a_gap_in_which_an_object_may_have_come_and_gone_only_a_newer_pod_vouches_for_its_absence() {
    for (created, want) in [(35, true), (45, false)] {
        let mut copies = replica(&Stored::Nothing, Some(43));
        copies.unsettle();
        copies.object_read(&secret("s"), Stored::Nothing, at(44));
        copies.pod_seen(Holder { created: at(created), ..holder(45, Pinned::Absent { node: NodeWas::Clean }) }, at(45));
        assert_eq!(stays_marked(copies, &Stored::Nothing), want, "created at {created}");
    }
}

#[test]
fn a_new_replica_drops_the_ledgers_mark_whether_it_lists_the_pod_or_sees_it_arrive() {
    let (data, stored) = (secret("s"), Stored::Object(object(30)));
    for (node, want) in [(NodeWas::Clean, false), (NodeWas::Unknown, true)] {
        for is_listed in [true, false] {
            let (mut copies, next) = (Copies::default(), holder(45, pinned(&object(30), node)));
            copies.pods_listed(
                Vec::from_iter(is_listed.then(|| next.clone())),
                version(44 + i64::from(is_listed)),
                true,
                at(45),
            );
            copies.import(&data, replica(&stored, Some(43)).export(&data, false, at(44)).unwrap(), at(45));
            copies.object_read(&data, stored.clone(), at(45));
            copies.pod_seen(next, at(46));
            assert_eq!(stays_marked(copies, &stored), want, "{node:?}, listed: {is_listed}");
        }
    }
}

#[test]
fn a_mark_that_was_dropped_after_a_gap_is_not_brought_back_by_a_late_ledger() {
    let (data, new) = (secret("s"), object(30));
    let node = NodeWas::Clean;
    for (pin, stored) in [(pinned(&new, node), Stored::Object(new)), (Pinned::Absent { node }, Stored::Nothing)] {
        let mut copies = replica(&stored, None);
        let ledger = copies.export(&data, false, at(44)).unwrap();
        copies.pods_listed(vec![holder(45, pin)], version(47), true, at(47));
        copies.import(&data, ledger, at(47));
        copies.object_read(&data, stored.clone(), at(47));
        assert!(!stays_marked(copies, &stored), "with {stored:?}");
    }
}

#[test]
fn a_mark_that_was_dropped_after_a_gap_does_not_hide_the_ledgers_mark_for_a_later_deletion() {
    let (data, new) = (secret("s"), Incarnation { immutable: Some(false), ..object(30) });
    let mut copies = replica(&Stored::Object(new.clone()), None);
    let mut ledger = copies.export(&data, false, at(44)).unwrap();
    // Unseen, the next Pod's object was made immutable, and was replaced in its turn.
    ledger.marks.get_mut("a").unwrap().through = at(45);
    let newest = Stored::Object(Incarnation { immutable: Some(false), ..object(50) });
    let pin = Pinned::Object { uid: new.uid, version: new.version, immutable: false, node: NodeWas::Clean };
    copies.unsettle();
    copies.pods_listed(vec![holder(45, pin)], version(47), true, at(47));
    copies.expire(at(58));
    copies.import(&data, ledger, at(58));
    copies.object_read(&data, newest.clone(), at(58));
    assert!(stays_marked(copies, &newest));
}

#[test]
fn a_mark_that_was_dropped_after_a_gap_is_not_brought_back_by_late_news_of_the_old_pod() {
    let (data, stored) = (secret("s"), Stored::Object(object(30)));
    let (first, next) = (holder(20, pinned(&object(10), NodeWas::Clean)), pinned(&object(30), NodeWas::Clean));
    let mut copies = Copies::default();
    copies.pods_listed(vec![holder(45, next)], version(47), true, at(47));
    copies.import(&data, replica(&stored, None).export(&data, false, at(44)).unwrap(), at(47));
    copies.object_read(&data, stored.clone(), at(47));
    copies.pod_seen(first.clone(), at(48));
    copies.pod_left(first.uid, Departure::Finished, at(48));
    assert!(!stays_marked(copies, &stored));
}

#[test]
fn a_dropped_mark_silences_only_the_ledgers_marks_for_pods_from_before_the_node_was_clean() {
    for (what, through, want) in [
        ("the ledger had not heard of this replica's last Pod", at(15), false),
        ("another Pod came and went in the gap", at(35), false),
        ("the next Pod was there at a later deletion", at(45), true),
        ("a force-deleted Pod, of any age, was there at a later deletion", Timestamp::UNIX_EPOCH, true),
    ] {
        let (data, mut copies) = (secret("s"), replica(&Stored::Nothing, None));
        let mut ledger = copies.export(&data, false, at(44)).unwrap();
        ledger.marks.get_mut("a").unwrap().through = through;
        if through == Timestamp::UNIX_EPOCH {
            ledger.lingering.insert(Uid::of("forced"), Lingering { node: "a".into(), until: at(90) });
        }
        copies.pods_listed(vec![holder(45, Pinned::Absent { node: NodeWas::Clean })], version(47), true, at(47));
        copies.import(&data, ledger, at(47));
        copies.object_read(&data, Stored::Nothing, at(47));
        assert_eq!(stays_marked(copies, &Stored::Nothing), want, "{what}");
    }
}

#[test]
fn a_watch_that_is_far_behind_a_list_ends_with_the_same_marks_as_without_the_list() {
    for (what, node, have_met, want) in [
        ("the next Pods found the node clean", NodeWas::Clean, false, false),
        ("they were let go unchecked", NodeWas::Unknown, false, true),
        ("they met the first Pod after all", NodeWas::Clean, true, true),
    ] {
        for is_listed in [false, true] {
            let (data, stored) = (secret("s"), Stored::Object(object(30)));
            let first = holder(20, pinned(&object(10), NodeWas::Clean));
            let next = [45, 46].map(|second| holder(second, pinned(&object(30), node)));
            let mut copies = replica(&stored, None);
            if is_listed {
                copies.pods_listed(next.to_vec(), version(47), false, at(47));
            }
            copies.pod_seen(first.clone(), at(58));
            copies.pod_seen(Holder { version: version(if have_met { 47 } else { 40 }), ..first.clone() }, at(58));
            copies.pod_left(first.uid, Departure::Finished, at(58));
            for holder in &next {
                copies.pod_seen(holder.clone(), at(58));
            }
            copies.expire(at(70));
            let is_marked = copies.old_copies(&data, &stored, None, at(70)) != OldCopies::On(Default::default());
            assert_eq!(is_marked, want, "{what}, listed: {is_listed}");
        }
    }
}

#[test]
fn a_pod_that_only_a_list_has_shown_does_not_end_the_ledgers_mark_for_a_later_deletion() {
    let (data, new) = (secret("s"), Incarnation { immutable: Some(false), ..object(30) });
    let pin = Pinned::Object { uid: new.uid, version: new.version.clone(), immutable: false, node: NodeWas::Clean };
    let node = NodeWas::Clean;
    for (pin, stored) in [(pin, Stored::Object(new)), (Pinned::Absent { node }, Stored::Nothing)] {
        for (what, reported) in [("the listed Pod changes", 46), ("a Pod that was checked with it arrives", 50)] {
            let mut copies = replica(&stored, Some(40));
            let mut ledger = copies.export(&data, false, at(44)).unwrap();
            copies.pods_listed(vec![holder(46, pin.clone())], version(47), false, at(47));
            // The watch of objects is late, and has not reported the immutable object that came and went since.
            ledger.marks.get_mut("a").unwrap().through = at(48);
            copies.import(&data, ledger, at(49));
            copies.pod_seen(holder(reported, pin.clone()), at(50));
            assert!(stays_marked(copies, &stored), "{what}, with {stored:?}");
        }
    }
}

#[test]
fn a_pod_that_was_bound_in_the_second_of_the_deletion_counts_although_it_is_heard_of_later() {
    let (mut copies, data, old) = (Copies::default(), secret("s"), object(10));
    let into_second_29 = |millis| at(29) + SignedDuration::from_millis(millis);
    copies.object_seen(&data, old.clone(), at(10));
    copies.object_deleted(&data, Incarnation { version: version(30), ..old.clone() }, into_second_29(500));
    copies.left_caches(&data, &version(30), into_second_29(550));
    copies.expire(into_second_29(600));
    copies.pod_seen(holder(29, pinned(&old, NodeWas::Clean)), into_second_29(700));
    assert!(stays_marked(copies, &Stored::Nothing));
}

#[test]
fn a_node_whose_clock_is_ahead_does_not_pass_a_mark_to_pods_that_come_after_its_end() {
    let stored = Stored::Object(object(30));
    let mut copies = replica(&stored, Some(35));
    let ahead = Holder { bound: at(400), ..holder(32, Pinned::NotReviewed) };
    copies.pod_seen(ahead.clone(), at(32));
    copies.pod_left(ahead.uid, Departure::Finished, at(40));
    copies.expire(at(46));
    copies.pod_seen(holder(50, pinned(&object(30), NodeWas::Clean)), at(50));
    copies.unsettle();
    copies.object_read(&secret("s"), stored.clone(), at(51));
    assert!(!stays_marked(copies, &stored));
}

#[test]
fn the_ledger_can_shorten_the_time_of_a_pod_that_has_ended_early() {
    let (mut copies, data, stored) = (Copies::default(), secret("s"), Stored::Object(object(30)));
    let mut ledger = replica(&stored, Some(40)).export(&data, false, at(44)).unwrap();
    copies.pods_listed(Vec::new(), version(44), true, at(44));
    for until in [3600, 45] {
        ledger.lingering.values_mut().for_each(|pod| pod.until = at(until));
        copies.import(&data, ledger.clone(), at(46));
    }
    copies.object_read(&data, stored.clone(), at(46));
    assert!(!stays_marked(copies, &stored));
}
