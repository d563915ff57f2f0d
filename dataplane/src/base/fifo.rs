//! A first-in, first-out queue for the paths that every tagged message takes.

/// Items lie in a row and are moved to the start now and then, which takes a third of the
/// instructions that `VecDeque` spends on wrapping its indexes.
pub struct Fifo<T> {
    items: Vec<T>,
    /// How many at the start of `items` have been popped.
    popped: usize,
}

impl<T> Default for Fifo<T> {
    fn default() -> Self {
        Self { items: Vec::new(), popped: 0 }
    }
}

impl<T: Copy> Fifo<T> {
    #[inline(always)]
    pub fn push(&mut self, item: T) {
        if self.items.len() == self.items.capacity() {
            self.make_room();
        }
        self.items.push(item);
    }

    /// Leaves room for three times what is queued, so that items are seldom moved.
    #[cold]
    fn make_room(&mut self) {
        self.items.drain(..std::mem::take(&mut self.popped));
        self.items.reserve(3 * self.items.len() + 64);
    }

    #[inline(always)]
    pub fn first(&self) -> Option<&T> {
        self.items.get(self.popped)
    }

    #[inline(always)]
    pub fn pop_if(&mut self, wanted: impl FnOnce(&T) -> bool) -> Option<T> {
        // `Option::filter` is not always inlined.
        let first = *self.first()?;
        if !wanted(&first) {
            return None;
        }
        self.popped += 1;
        Some(first)
    }

    #[inline(always)]
    pub fn pop(&mut self) -> Option<T> {
        self.pop_if(|_| true)
    }

    /// Oldest first.
    pub fn as_slice(&self) -> &[T] {
        &self.items[self.popped..]
    }

    pub fn retain(&mut self, wanted: impl FnMut(&T) -> bool) {
        self.items.drain(..std::mem::take(&mut self.popped));
        self.items.retain(wanted);
    }
}
