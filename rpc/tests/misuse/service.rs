#[caloris::service]
struct NotATrait;

#[caloris::service]
trait Mutates {
    fn set(&mut self, value: u8);
}

#[caloris::service]
trait Borrows {
    fn find(&self, key: &str) -> bool;
}

#[caloris::service]
trait IsGeneric {
    fn put<T>(&self, value: T);
}

#[caloris::service]
trait LacksResult {
    async fn size(&self) -> u64;
}

#[caloris::service]
trait RunsInTwoPlaces {
    #[on(disk)]
    async fn sync(&self) -> caloris::Result<()>;
}

#[caloris::service]
trait RepliesToOneWay {
    #[one_way]
    fn note(&self) -> u8;
}

#[caloris::service]
trait WantsRequestLast {
    fn who(&self, name: String, request: caloris::Request);
}

#[caloris::service]
trait Clashes {
    fn register(&self);
}

fn main() {}
