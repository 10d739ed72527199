//! Lookups by several values at once.
//!
//! nft has no syntax for putting one lookup's result into the next one's key. So the result waits in
//! the packet's priority, which unlike the mark has no other user on the way.

use std::time::Duration;

use netlink_packet_netfilter::nftables::{Expressions, Lookup, Meta, MetaKey, Register};
use rtnetlink::packet_core::DefaultNla;

use super::{Clause, Field, Reg1, Step, and, data, load, look_up, set_meta};

#[derive(Clone, Copy)]
pub(crate) enum Part {
    Field(Field),
    /// The first so many bits of a port.
    Prefix(Field, u8),
    Protocol,
    InputDevice,
    /// What [`Key::map`] or [`hold`] left.
    Held,
}

pub(crate) struct Key {
    words: String,
    steps: Vec<Step>,
}

impl Key {
    pub fn of(parts: &[Part]) -> Self {
        let (mut words, mut steps, mut next) = (Vec::new(), Vec::new(), libc::NFT_REG32_00 as u32);
        for &part in parts {
            let register = Register::from(next);
            let meta =
                |key| Expressions::Meta(vec![Meta::Key(key), Meta::DestinationRegister(register)]);
            let (word, length, code) = match part {
                Part::Field(field) | Part::Prefix(field, 16) => {
                    if let Field::Source(family) | Field::Destination(family) = field {
                        steps.insert(0, Step::Family(family));
                    }
                    (field.words(), field.length(), vec![field.load(register)])
                }
                Part::Prefix(field, bits) => {
                    let mask = u16::MAX << (16 - bits);
                    let code = vec![field.load(register), and(register, &mask.to_be_bytes())];
                    (format!("{} & {mask:#x}", field.words()), 2, code)
                }
                Part::Protocol => ("meta l4proto".into(), 1, vec![meta(MetaKey::L4Proto)]),
                Part::InputDevice => ("iifname".into(), 16, vec![meta(MetaKey::Iifname)]),
                Part::Held => ("meta priority".into(), 4, vec![meta(MetaKey::Priority)]),
            };
            words.push(word);
            steps.extend(code.into_iter().map(Step::Run));
            next += length.div_ceil(4);
        }
        let words = words.join(" . ");
        Self { words, steps }
    }

    fn then(mut self, words: String, code: impl IntoIterator<Item = Expressions>) -> Clause {
        self.steps.extend(code.into_iter().map(Step::Run));
        let steps = self.steps;
        Clause::default() + Clause { words, steps }
    }

    pub fn found_in(self, set: &str) -> Clause {
        let words = format!("{} @{set}", self.words);
        self.then(words, [look_up(set, 0)])
    }

    /// Holds the map's value. If it has none, the rule ends and the last one stays.
    pub fn map(self, map: &str) -> Clause {
        let words = format!("meta priority set {} map @{map}", self.words);
        let look_up = Expressions::Lookup(vec![
            Lookup::SourceRegister(Reg1),
            Lookup::DestinationRegister(Reg1),
            Lookup::Set(map.into()),
        ]);
        self.then(words, [look_up, set_meta(MetaKey::Priority)])
    }

    /// Adds it to a set, or renews it there. If the set is full, the rule ends.
    pub fn note_in(self, set: &str, timeout: Duration) -> Clause {
        const SET_NAME: u16 = 1;
        const OPERATION: u16 = 3;
        const KEY_REGISTER: u16 = 4;
        const TIMEOUT: u16 = 6;
        let words = format!(
            "update @{set} {{ {} timeout {}s }}",
            self.words,
            timeout.as_secs()
        );
        let update = Expressions::Other {
            expression_type: "dynset".into(),
            attributes: vec![
                DefaultNla::new(SET_NAME, format!("{set}\0").into()),
                DefaultNla::new(OPERATION, libc::NFT_DYNSET_OP_UPDATE.to_be_bytes().into()),
                DefaultNla::new(KEY_REGISTER, u32::from(Reg1).to_be_bytes().into()),
                DefaultNla::new(TIMEOUT, (timeout.as_millis() as u64).to_be_bytes().into()),
            ],
        };
        self.then(words, [update])
    }
}

pub(crate) fn hold(value: u16) -> Clause {
    let code = [
        load(Reg1, data(&u32::from(value).to_ne_bytes())),
        set_meta(MetaKey::Priority),
    ];
    Clause::new(format!("meta priority set 0:{value:x}"), code)
}
