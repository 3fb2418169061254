//! The bytes of the messages.

use std::fs;

use fleetprof_shared::messages::PROTOCOL;

use crate::specimens;
use support::paths::project;

#[test]
fn no_message_changes_without_a_new_protocol_number() {
    let lines = specimens::messages()
        .into_iter()
        .map(|(name, bytes)| format!("{name} {}\n", hex::encode(bytes)));
    let (now, folder) = (String::from_iter(lines), project().join("tests/formats"));
    let golden =
        |protocol: u32| fs::read_to_string(folder.join(format!("protocol-{protocol}.txt")));
    assert!(
        golden(PROTOCOL).is_ok_and(|golden| golden == now),
        "raise PROTOCOL if you have not, and write this to tests/formats/protocol-N.txt:\n{now}"
    );
    // Without these, two versions could not even tell each other that they differ.
    assert!(now.starts_with("frozen-protocol fb2c01\nfrozen-refusal 0101026e6f\n"));
}
