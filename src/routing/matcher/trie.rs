//! Finds the patterns that match a subject, or the keys of a topic exchange that match a routing key, in a tree of
//! their words.

use std::hash::BuildHasher;
use std::{iter, mem};

use super::id_table::IdTable;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use slab::Slab;

use super::FilterId;
use super::positions::Positions;
use crate::address::Step;

type NodeId = u32;
const ROOT: NodeId = 0;

/// Matching walks all branches at once, a word at a time, so `#` never backtracks.
pub struct Trie {
    nodes: Slab<Node>,
    /// Every node that a literal word leads to, by parent and word. One table keeps a node small.
    words: IdTable,
    /// The links are indexed by node. Only long subjects read them, so they are kept out of the nodes.
    links: Vec<Links>,
    hasher: RandomState,
    /// Counts the words ever walked, to mark the nodes already reached by the current one.
    steps: u64,
    reached: Vec<NodeId>,
    next: Vec<NodeId>,
}

#[derive(Default)]
struct Node {
    parent: NodeId,
    /// The word that leads here, which is empty for a wildcard.
    word: Box<[u8]>,
    children: u32,
    one: Option<NodeId>,
    many: Option<NodeId>,
    /// Whether `#` leads here, so that matching may stay at this node for any further word.
    repeats: bool,
    filter: Option<FilterId>,
    reached_at: u64,
}

/// Chains the children that literal words lead to. The root is no child, so it stands for none.
#[derive(Clone, Copy, Default)]
struct Links {
    first_child: NodeId,
    before: NodeId,
    after: NodeId,
}

impl Default for Trie {
    fn default() -> Self {
        let (nodes, links) = (Slab::from_iter([(ROOT as usize, Node::default())]), vec![Links::default()]);
        let (words, hasher, steps, reached, next) = Default::default();
        Self { nodes, words, links, hasher, steps, reached, next }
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

    /// Does the same as [`Trie::find`] for a subject of thousands of words, where that could visit a node behind a `#`
    /// once for each word.
    ///
    /// This visits each node once, with all the places in the subject at which it is reached.
    #[cold]
    #[inline(never)]
    pub fn find_long<'a>(&self, words: impl Iterator<Item = &'a [u8]>, found: &mut Vec<FilterId>) -> usize {
        let words = Vec::from_iter(words);
        let (end, mut steps) = (words.len(), words.len());
        let (mut start, mut of_any, mut of_word) = (Positions::new(end), Positions::new(end), HashMap::default());
        for (place, &word) in words.iter().enumerate() {
            of_any.insert(place);
            of_word.entry(word).or_insert_with(|| Positions::new(end)).insert(place);
        }
        start.insert(0);
        let (mut pending, mut children) = (vec![(ROOT, start)], Vec::new());
        while let Some((at, places)) = pending.pop() {
            let Node { one, many, filter, children: count, .. } = self.nodes[at as usize];
            found.extend(filter.filter(|_| places.contains(end)));
            pending.extend(many.and_then(|many| Some((many, Positions::onwards(places.iter().next()?, end)))));
            pending.extend(one.and_then(|one| Some((one, places.advance(&of_any)?))));
            // A node may have far more children than places, or the reverse, so this goes through the fewer.
            let tries = places.count().min(count as usize);
            if tries == count as usize {
                children.extend(self.children_by_word(at));
            } else {
                children.extend(places.iter().filter_map(|place| self.child_by_word(at, words.get(place)?)));
                children.sort_unstable();
                children.dedup();
            }
            for child in children.drain(..) {
                let starts = of_word.get(&*self.nodes[child as usize].word);
                pending.extend(starts.and_then(|starts| Some((child, places.advance(starts)?))));
            }
            steps += 1 + tries + end / 256;
        }
        steps
    }

    fn children_by_word(&self, parent: NodeId) -> impl Iterator<Item = NodeId> {
        let first = self.links[parent as usize].first_child;
        iter::successors(Some(first), |&at| Some(self.links[at as usize].after)).take_while(|&at| at != ROOT)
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
        self.words.find(self.hash((parent, word)), |id| self.nodes[id as usize].edge() == (parent, word))
    }

    #[inline]
    fn hash(&self, edge: (NodeId, &[u8])) -> u32 {
        self.hasher.hash_one(edge) as u32
    }

    fn grow(&mut self, parent: NodeId, step: Step<'_>) -> NodeId {
        let child = self.nodes.insert(Node { parent, repeats: step == Step::Many, ..Node::default() }) as NodeId;
        self.node(parent).children += 1;
        self.links.resize(self.links.len().max(child as usize + 1), Links::default());
        match step {
            Step::One => self.node(parent).one = Some(child),
            Step::Many => self.node(parent).many = Some(child),
            Step::Word(word) => {
                let after = mem::replace(&mut self.links[parent as usize].first_child, child);
                self.links[child as usize].after = after;
                self.links[after as usize].before = child;
                self.node(child).word = word.as_bytes().into();
                self.words.insert(self.hash((parent, word.as_bytes())), child);
            }
        }
        child
    }

    /// Removes a leaf, and gives its parent.
    fn prune(&mut self, leaf: NodeId) -> NodeId {
        let node = self.nodes.remove(leaf as usize);
        if self.words.remove(self.hash(node.edge()), leaf) {
            let Links { before, after, .. } = mem::take(&mut self.links[leaf as usize]);
            self.links[after as usize].before = before;
            match before {
                ROOT => self.links[node.parent as usize].first_child = after,
                _ => self.links[before as usize].after = after,
            }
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
