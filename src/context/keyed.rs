//! Lets a component's table be indexed by a key type of its own, so that one table's keys cannot be used in another.

/// Implements `Index` and `IndexMut` for a table. The closure-like part names the place that a key stands for.
macro_rules! index_by {
    ($table:ty, $key:ty => $item:ty, |$all:ident, $at:ident| $place:expr) => {
        impl std::ops::Index<$key> for $table {
            type Output = $item;

            #[inline(always)]
            fn index(&self, $at: $key) -> &$item {
                let $all = self;
                &$place
            }
        }

        impl std::ops::IndexMut<$key> for $table {
            #[inline(always)]
            fn index_mut(&mut self, $at: $key) -> &mut $item {
                let $all = self;
                &mut $place
            }
        }
    };
}

pub(crate) use index_by;
