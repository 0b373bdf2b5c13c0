//! Which expert has which slot, and which gives way.

use super::{Division, Layer, Usage};

/// The slot of an expert that has none, as in `wgsl/moe/choose.wgsl`.
pub const ABSENT: u32 = u32::MAX;
/// A prompt's expert replaces a resident one only if its score is this many times as high.
const PROMOTION_MARGIN: f32 = 1.5;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Slot {
    Free,
    /// Being read into, so neither usable nor to be taken.
    Reserved,
    Held {
        layer: u32,
        expert: u32,
    },
}

pub struct Cache {
    pub division: Division,
    pub usage: Usage,
    /// `[layer][expert]`: a slot of the layer's pool, or [`ABSENT`].
    map: Vec<Vec<u32>>,
    /// `[pool][slot]`
    pools: Vec<Vec<Slot>>,
}

impl Cache {
    /// With no slots.
    pub fn new(layers: &[Layer], division: Division) -> Self {
        Self {
            usage: Usage::new(layers),
            map: layers.iter().map(|layer| vec![ABSENT; layer.experts]).collect(),
            pools: vec![Vec::new(); division.pools.len()],
            division,
        }
    }

    /// Goes on with other pools, which have no slots.
    pub fn restart(&mut self, division: Division) {
        self.map.iter_mut().for_each(|row| row.fill(ABSENT));
        (self.pools, self.division) = (vec![Vec::new(); division.pools.len()], division);
    }

    /// Per expert of a layer, its slot or [`ABSENT`].
    pub fn row(&self, layer: usize) -> &[u32] {
        &self.map[layer]
    }

    pub fn has(&self, layer: usize, expert: usize) -> bool {
        self.map[layer][expert] != ABSENT
    }

    /// Per pool.
    pub fn slots(&self) -> Vec<usize> {
        self.pools.iter().map(Vec::len).collect()
    }

    /// Sets aside up to `count` slots that suit `layer`: free ones, and then those of the least likely experts for
    /// which `is_pinned(layer, expert)` does not hold.
    pub fn reserve(&mut self, layer: usize, count: usize, is_pinned: impl Fn(usize, usize) -> bool) -> Vec<usize> {
        let pool = self.division.pool_of[layer];
        let slots: Vec<_> = self.coldest(pool, count, is_pinned).into_iter().map(|(_, slot)| slot).collect();
        slots.iter().for_each(|&slot| self.set(pool, slot, Slot::Reserved));
        slots
    }

    /// Gives a reserved slot to the expert that now lies in it.
    pub fn fill(&mut self, layer: usize, expert: usize, slot: usize) {
        self.set(self.division.pool_of[layer], slot, Slot::Held { layer: layer as u32, expert: expert as u32 });
    }

    /// Frees a slot of `layer`'s pool.
    pub fn vacate(&mut self, layer: usize, slot: usize) {
        self.set(self.division.pool_of[layer], slot, Slot::Free);
    }

    /// Reserves slots for those of a layer's absent `experts` that are clearly likelier than what they would replace.
    /// Returns each such expert with its slot.
    pub fn promote(&mut self, layer: usize, experts: &[usize]) -> Vec<(usize, usize)> {
        let (pool, mut experts) = (self.division.pool_of[layer], experts.to_vec());
        self.sort_likeliest_first(layer, &mut experts);
        let pairs = experts.iter().zip(self.coldest(pool, experts.len(), |_, _| false));
        let gains =
            pairs.take_while(|&(&expert, (score, _))| self.usage.score(layer, expert) > PROMOTION_MARGIN * score);
        let promoted: Vec<_> = gains.map(|(&expert, (_, slot))| (expert, slot)).collect();
        promoted.iter().for_each(|&(_, slot)| self.set(pool, slot, Slot::Reserved));
        promoted
    }

    pub fn sort_likeliest_first(&self, layer: usize, experts: &mut [usize]) {
        experts.sort_by(|&a, &b| self.usage.score(layer, b).total_cmp(&self.usage.score(layer, a)));
    }

    /// The likeliest absent experts that a pool has free slots for, as (layer, expert), in the order of the file.
    pub fn worth_warming(&self, pool: usize) -> Vec<(usize, usize)> {
        let layers = self.division.pools[pool].layers.iter();
        let all = layers.flat_map(|&layer| (0..self.map[layer].len()).map(move |expert| (layer, expert)));
        let mut absent: Vec<_> = all.filter(|&(layer, expert)| !self.has(layer, expert)).collect();
        absent.sort_by(|a, b| self.usage.score(b.0, b.1).total_cmp(&self.usage.score(a.0, a.1)).then(a.1.cmp(&b.1)));
        absent.truncate(self.pools[pool].iter().filter(|&&slot| slot == Slot::Free).count());
        absent.sort_unstable();
        absent
    }

    /// Gives a pool, of which no slot is reserved, `count` slots, and keeps its likeliest experts.
    /// Returns the old and the new slot of each that stays, in the order of the new.
    pub fn resize(&mut self, pool: usize, count: usize) -> Vec<(usize, usize)> {
        let surplus = self.pools[pool].len().saturating_sub(count);
        self.coldest(pool, surplus, |_, _| false).into_iter().for_each(|(_, slot)| self.set(pool, slot, Slot::Free));
        let old = std::mem::replace(&mut self.pools[pool], vec![Slot::Free; count]);
        let mut displaced = old.iter().enumerate().skip(count).filter(|&(_, &slot)| slot != Slot::Free);
        let mut moves = Vec::new();
        for (to, own) in old.iter().enumerate().take(count) {
            let tenant = if *own == Slot::Free { displaced.next() } else { Some((to, own)) };
            if let Some((from, &slot)) = tenant {
                self.set(pool, to, slot);
                moves.push((from, to));
            }
        }
        moves
    }

    /// Up to `count` slots with their tenants' scores, the lowest first.
    fn coldest(&self, pool: usize, count: usize, is_pinned: impl Fn(usize, usize) -> bool) -> Vec<(f32, usize)> {
        if count == 0 {
            return Vec::new();
        }
        let scored = self.pools[pool].iter().enumerate().filter_map(|(index, &slot)| match slot {
            Slot::Free => Some((-1.0, index)),
            Slot::Reserved => None,
            Slot::Held { layer, expert } => {
                let (layer, expert) = (layer as usize, expert as usize);
                (!is_pinned(layer, expert)).then(|| (self.usage.score(layer, expert), index))
            }
        });
        let mut scored: Vec<_> = scored.collect();
        let order = |a: &(f32, usize), b: &(f32, usize)| a.0.total_cmp(&b.0).then(a.1.cmp(&b.1));
        if count < scored.len() {
            scored.select_nth_unstable_by(count, order);
            scored.truncate(count);
        }
        scored.sort_unstable_by(order);
        scored
    }

    fn set(&mut self, pool: usize, index: usize, slot: Slot) {
        if let Slot::Held { layer, expert } = std::mem::replace(&mut self.pools[pool][index], slot) {
            self.map[layer as usize][expert as usize] = ABSENT;
        }
        if let Slot::Held { layer, expert } = slot {
            self.map[layer as usize][expert as usize] = index as u32;
        }
    }
}
