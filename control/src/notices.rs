//! Things that the user should hear of once, however often they happen.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::sync::lock;

const MOST_NOTICES: usize = 64;
const MOST_ERRORS: usize = 32;

#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<Lists>>);

#[derive(Clone, Default)]
pub struct Lists {
    /// Oldest first.
    pub notices: Vec<Repeated>,
    /// By when each last happened, oldest first.
    pub errors: Vec<Repeated>,
}

#[derive(Clone)]
pub struct Repeated {
    pub text: String,
    pub count: u64,
    pub last: Instant,
}

impl Notices {
    /// Keeps and logs `text`, unless it was said before or too much has been.
    pub fn add(&self, text: String) {
        let mut lists = lock(&self.0);
        if let Some(notice) = lists.notices.iter_mut().find(|notice| notice.text == text) {
            (notice.count, notice.last) = (notice.count + 1, Instant::now());
        } else if lists.notices.len() < MOST_NOTICES {
            lists.notices.push(Repeated { text: text.clone(), count: 1, last: Instant::now() });
            drop(lists);
            tracing::warn!(target: "spinwire", "{text}");
        }
    }

    /// Keeps an error for operators; the program is told in its own way. Errors that differ only in
    /// words with digits, such as handles, ports and times, are one, with the latest text.
    pub fn add_error(&self, text: String) {
        let errors = &mut lock(&self.0).errors;
        let alike = errors.iter().position(|error| wording(&error.text).eq(wording(&text)));
        let count = alike.map_or(0, |place| errors.remove(place).count) + 1;
        if errors.len() == MOST_ERRORS {
            errors.remove(0);
        }
        errors.push(Repeated { text, count, last: Instant::now() });
    }

    pub fn all(&self) -> Vec<String> {
        lock(&self.0).notices.iter().map(|notice| notice.text.clone()).collect()
    }

    pub fn lists(&self) -> Lists {
        lock(&self.0).clone()
    }
}

fn wording(text: &str) -> impl Iterator<Item = &str> {
    text.split(' ').filter(|word| !word.bytes().any(|byte| byte.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_that_differ_only_in_numbers_are_one_line_and_the_lines_are_bounded() {
        let notices = Notices::default();
        for round in 0..1000 {
            notices.add_error(format!("peer 0.{round} (feed, at 10.0.0.1:{round}) is dead"));
            notices.add_error(format!("peer 1.1 ({}) refused", "x".repeat(round % 100)));
        }
        let errors = notices.lists().errors;
        let Repeated { text, count, .. } = &errors[MOST_ERRORS - 2];
        assert_eq!((&**text, *count), ("peer 0.999 (feed, at 10.0.0.1:999) is dead", 1000));
        assert_eq!(errors.len(), MOST_ERRORS);
    }
}
