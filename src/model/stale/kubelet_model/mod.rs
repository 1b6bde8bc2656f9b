//! Plays seeded histories against a small model of the kubelet's reference counting, and compares two replicas with it.

mod replica;
mod world;

use crate::model::{
    stale::{
        history::{Incarnation, Uid},
        sighting::Departure,
    },
    testing::{at, secret},
};
use replica::{News, Replica};
use world::{Nodes, PodState, World};

/// After a change to the rules, play many more.
fn histories() -> u64 {
    std::env::var("HISTORIES").map_or(80, |count| count.parse().unwrap())
}

/// Plays histories in which `upset` is now and then called, and has `check` compare what a replica thinks with what is
/// so after each second.
fn play_all(world: impl Fn(u64) -> World, upset: fn(&mut World), check: fn(&Nodes, &Nodes) -> bool) {
    let mut stale_answers = 0;
    for mut world in (0..histories()).map(world) {
        for _ in 0..150 {
            world.act(upset);
            stale_answers += world.compare(check);
        }
    }
    assert!(stale_answers > 1000, "only {stale_answers} answers were about a stale node");
}

fn slowest_kubelets(seed: u64) -> World {
    World { has_slowest_kubelets: true, ..World::new(seed) }
}

fn store_immutable(world: &mut World) {
    let created = at(world.second - 1);
    let object = Incarnation { uid: Uid::of("old"), version: "1".parse().unwrap(), created, immutable: Some(true) };
    world.stored = Some(object.clone());
    world.broadcast(News::Written(object));
}

fn restart(world: &mut World) {
    world.stop_refgate();
    world.start_refgate();
}

#[test]
fn exactly_the_stale_nodes_are_marked_whoever_reviewed_their_pods() {
    play_all(slowest_kubelets, |_| {}, Nodes::eq);
}

#[test]
fn a_restart_forgets_no_stale_node_and_suspects_no_clean_one() {
    // For 10 s a new replica allows for Pods that have just gone, so these histories leave that time free.
    let calm_restart = |world: &mut World| {
        if world.pods.iter().all(|pod| {
            pod.state != PodState::Unscheduled && (pod.holder.grace_ends.is_none() || pod.state != PodState::Running)
        }) {
            world.wait(11);
            restart(world);
            world.wait(11);
        }
    };
    play_all(slowest_kubelets, calm_restart, Nodes::eq);
}

#[test]
fn no_stale_node_is_missed_over_a_restart_at_any_moment() {
    play_all(World::new, restart, Nodes::is_superset);
}

#[test]
fn no_stale_node_is_missed_over_a_restart_where_the_ledger_had_no_room() {
    let restart = |world: &mut World| {
        world.stop_refgate();
        world.is_ledger_full = true;
        // Without the ledger nothing tells of a Pod that has left, so these histories let its kubelet finish.
        world.wait(40);
        world.start_refgate();
    };
    play_all(World::new, restart, Nodes::is_superset);
}

#[test]
fn no_stale_node_is_missed_where_an_object_in_use_is_replaced_while_nothing_watches() {
    let outage = |world: &mut World| {
        let is_in_use = world.pods.iter().any(|pod| pod.state == PodState::Running);
        if !is_in_use || world.stored.as_ref().is_none_or(|object| object.immutable == Some(false)) {
            return;
        }
        world.stop_refgate();
        for _ in 0..world.random.u8(1..=2) {
            world.change_object();
            world.tick();
            for _ in 0..world.random.u8(..4) {
                world.change_pods();
                world.tick();
            }
        }
        // A Pod that has left unseen is allowed for only by having new Pods wait, not by a mark.
        world.wait(40);
        world.start_refgate();
    };
    play_all(World::new, outage, Nodes::is_superset);
}

#[test]
fn no_stale_node_is_missed_by_a_replica_whose_watches_and_ledger_are_late() {
    play_all(World::new, World::delay_or_list, Nodes::is_superset);
}

#[test]
fn no_stale_node_is_missed_where_one_replica_restarts_and_the_other_is_late() {
    let upset = |world: &mut World| {
        if world.random.u8(..3) == 0 {
            world.start_replica(0);
        } else {
            world.delay_or_list();
        }
    };
    play_all(World::new, upset, Nodes::is_superset);
}

#[test]
fn a_late_replica_leaves_no_clean_node_marked_where_each_pod_was_checked() {
    let mut cleared = 0;
    for seed in 0..histories() {
        let mut world = World { checks_every_pod: true, ..slowest_kubelets(seed) };
        for _ in 0..80 {
            let before = world.really_stale();
            world.act(World::delay_or_list);
            cleared += before.difference(&world.really_stale()).count();
        }
        world.wait(80);
        world.compare(Nodes::eq);
    }
    assert!(cleared > 30, "only {cleared} nodes became clean");
}

#[test]
fn every_order_of_the_same_news_gives_the_same_answer() {
    let mut stale_answers = 0;
    for seed in 0..histories() {
        let mut world = World::new(seed);
        // What was stored at first is known, as it is after the first read.
        store_immutable(&mut world);
        let known = world.replicas[1].as_ref().unwrap().heard.len();
        for _ in 0..60 {
            if world.random.u8(..6) == 0 {
                world.delay_or_list();
            }
            world.act(|_| {});
        }
        let (news, second) = (&world.replicas[1].as_ref().unwrap().heard, world.second);
        let want = Replica::hearing(news.iter().cloned()).conclusions(second - 10..second + 15);
        stale_answers += usize::from(!want.is_empty());
        for _ in 0..10 {
            let mut shuffled = news.clone();
            world.random.shuffle(&mut shuffled[known..]);
            for is_of_the_watch in News::IN_ORDER {
                let in_order = news.iter().filter(|(news, _)| is_of_the_watch(news));
                for (place, item) in shuffled.iter_mut().filter(|(news, _)| is_of_the_watch(news)).zip(in_order) {
                    *place = item.clone();
                }
            }
            assert_eq!(
                Replica::hearing(shuffled).conclusions(second - 10..second + 15),
                want,
                "after\n{}",
                world.story.join("\n")
            );
        }
    }
    assert!(stale_answers > 20, "only {stale_answers} histories ended with a stale node");
}

#[test]
fn a_pod_that_was_force_deleted_while_terminating_counts_for_a_replacement_that_nothing_saw() {
    let mut world = slowest_kubelets(0);
    store_immutable(&mut world);
    while world.pods.iter().all(|pod| pod.state != PodState::Running) {
        world.create_pod();
    }
    let pod = world.pods.last_mut().unwrap();
    pod.holder.grace_ends = Some(at(700));
    pod.state = PodState::Gone(700);
    let news = News::Pod(pod.holder.clone(), Some(Departure::Forced));
    world.broadcast(news);
    world.wait(20);
    assert!(world.replicas[0].as_ref().unwrap().copies.is_in_use(&secret("s")));
    world.stop_refgate();
    (0..2).for_each(|_| world.change_object());
    world.start_refgate();
    world.wait(20);
    assert_eq!((world.really_stale().len(), world.compare(Nodes::eq)), (1, 2));
}
