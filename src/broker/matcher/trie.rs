//! Subject patterns, or the keys of a topic exchange, as a tree of their words.

use std::hash::BuildHasher;
use std::mem;

use foldhash::fast::RandomState;
use hashbrown::HashTable;
use slab::Slab;

use super::FilterId;
use crate::address::Step;

type NodeId = u32;
const ROOT: NodeId = 0;

/// Matching walks all branches at once, a word at a time, so `#` never backtracks.
pub struct Trie {
    nodes: Slab<Node>,
    /// Every node that a literal word leads to, by parent and word. One table keeps a node small.
    words: HashTable<NodeId>,
    hasher: RandomState,
    /// Counts the words ever walked, to mark the nodes already reached by the current one.
    steps: u64,
    reached: Vec<NodeId>,
    next: Vec<NodeId>,
}

#[derive(Default)]
struct Node {
    parent: NodeId,
    /// Empty if a wildcard leads here.
    word: Box<[u8]>,
    children: u32,
    one: Option<NodeId>,
    many: Option<NodeId>,
    /// Whether `#` leads here, so that any further word may stay.
    repeats: bool,
    filter: Option<FilterId>,
    reached_at: u64,
}

impl Default for Trie {
    fn default() -> Self {
        let mut nodes = Slab::new();
        nodes.insert(Node::default());
        Self { nodes, words: HashTable::new(), hasher: RandomState::default(), steps: 0, reached: vec![], next: vec![] }
    }
}

impl Trie {
    pub fn insert<'a>(&mut self, steps: impl Iterator<Item = Step<'a>>, id: FilterId) {
        let end = steps.fold(ROOT, |at, step| self.child(at, step).unwrap_or_else(|| self.grow(at, step)));
        self.node(end).filter = Some(id);
    }

    pub fn remove<'a>(&mut self, mut steps: impl Iterator<Item = Step<'a>>) {
        let Some(mut at) = steps.try_fold(ROOT, |at, step| self.child(at, step)) else { return };
        self.node(at).filter = None;
        while at != ROOT && self.node(at).filter.is_none() && self.node(at).children == 0 {
            at = self.prune(at);
        }
    }

    /// Appends the patterns that match the words, and says how many nodes that visited.
    pub fn find<'a>(&mut self, words: impl Iterator<Item = &'a [u8]>, found: &mut Vec<FilterId>) -> usize {
        let mut visited = 0;
        self.steps += 1;
        self.next.clear();
        self.reach(Some(ROOT));
        for word in words {
            self.steps += 1;
            mem::swap(&mut self.reached, &mut self.next);
            self.next.clear();
            visited += self.reached.len();
            for index in 0..self.reached.len() {
                let at = self.reached[index];
                let Node { one, many, children, repeats, .. } = *self.node(at);
                if children > u32::from(one.is_some()) + u32::from(many.is_some()) {
                    self.reach(self.child_by_word(at, word));
                }
                self.reach(one);
                self.reach(repeats.then_some(at));
            }
        }
        found.extend(self.next.iter().filter_map(|&at| self.nodes[at as usize].filter));
        visited
    }

    /// Adds a node to the next set, with every `#` behind it, since those may match no word.
    #[inline]
    fn reach(&mut self, mut target: Option<NodeId>) {
        while let Some(at) = target {
            let node = &mut self.nodes[at as usize];
            if mem::replace(&mut node.reached_at, self.steps) == self.steps {
                return;
            }
            self.next.push(at);
            target = node.many;
        }
    }

    fn node(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }

    fn child(&self, parent: NodeId, step: Step<'_>) -> Option<NodeId> {
        match step {
            Step::Word(word) => self.child_by_word(parent, word.as_bytes()),
            Step::One => self.nodes[parent as usize].one,
            Step::Many => self.nodes[parent as usize].many,
        }
    }

    #[inline]
    fn child_by_word(&self, parent: NodeId, word: &[u8]) -> Option<NodeId> {
        let is_child = |&id: &NodeId| self.nodes[id as usize].edge() == (parent, word);
        self.words.find(self.hasher.hash_one((parent, word)), is_child).copied()
    }

    fn grow(&mut self, parent: NodeId, step: Step<'_>) -> NodeId {
        let child = self.nodes.insert(Node { parent, repeats: step == Step::Many, ..Node::default() }) as NodeId;
        self.node(parent).children += 1;
        match step {
            Step::One => self.node(parent).one = Some(child),
            Step::Many => self.node(parent).many = Some(child),
            Step::Word(word) => {
                self.node(child).word = word.as_bytes().into();
                let hash = |&id: &NodeId| self.hasher.hash_one(self.nodes[id as usize].edge());
                self.words.insert_unique(hash(&child), child, hash);
            }
        }
        child
    }

    /// Removes a leaf, and gives its parent.
    fn prune(&mut self, leaf: NodeId) -> NodeId {
        let node = self.nodes.remove(leaf as usize);
        if let Ok(entry) = self.words.find_entry(self.hasher.hash_one(node.edge()), |&id| id == leaf) {
            entry.remove();
        }
        let parent = self.node(node.parent);
        parent.children -= 1;
        parent.one.take_if(|id| *id == leaf);
        parent.many.take_if(|id| *id == leaf);
        node.parent
    }

    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.nodes.len() == 1 && self.words.is_empty()
    }
}

impl Node {
    #[inline]
    fn edge(&self) -> (NodeId, &[u8]) {
        (self.parent, &self.word)
    }
}
