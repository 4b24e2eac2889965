//! The rules by themselves, with no peer on a network and no clock.

use super::*;

fn claim(amount: usize) -> Claim {
    Claim::new(None, amount)
}

fn serve(share: &mut Share<u32>) -> Vec<u32> {
    std::iter::from_fn(|| share.lend_next()).map(|(_, _, waiter)| waiter).collect()
}

#[test]
fn the_engines_own_user_is_served_in_order_and_gets_the_reserve() {
    let mut share = Share::new(8, 1, None);
    let loan = share.try_take(claim(5)).unwrap();
    let tickets = [(4, 1), (1, 2), (4, 3)].map(|(amount, it)| share.wait(claim(amount), it));
    assert!(serve(&mut share).is_empty() && share.try_take(claim(1)).is_err());
    assert_eq!(share.cancel(tickets[1]), Some(2));
    share.give_back(loan);
    assert_eq!((serve(&mut share), share.lent(), share.waiting()), (vec![1, 3], 8, 0));
}

#[test]
fn one_claim_gets_through_however_large_and_the_background_leaves_the_reserve() {
    let mut share = Share::<u32>::new(80, 1, None);
    *share.background() = 1000;
    let large = share.try_take(claim(500)).unwrap();
    assert!(share.try_take(claim(1)).is_err());
    share.give_back(large);
    assert_eq!([5, 5, 1].map(|amount| share.try_take(claim(amount)).is_ok()), [true, true, false]);
}
