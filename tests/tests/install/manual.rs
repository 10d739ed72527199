//! Commands as the manual and the agent print them.

use std::fs;

use crate::artifacts::checkout;

/// The one command on a page of the manual that has these words.
#[track_caller]
pub fn documented(page: &str, words: &str) -> String {
    let text = fs::read_to_string(checkout().join("docs").join(page)).expect(page);
    let text = text.replace("\\\n", "");
    let found = Vec::from_iter(text.lines().filter(|line| line.contains(words)));
    assert_eq!(found.len(), 1, "lines of {page} with {words:?}");
    found[0].trim().to_owned()
}

/// The first command of that program in a problem's fix.
#[track_caller]
pub fn command_in<'a>(fix: &'a str, program: &str) -> &'a str {
    let mut quoted = fix.split('`').skip(1).step_by(2);
    quoted.find(|text| text.starts_with(program)).expect(fix)
}
