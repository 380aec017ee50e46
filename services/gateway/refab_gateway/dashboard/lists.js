// Small functions on lists that several views use.

export const sum = (numbers) => numbers.reduce((total, one) => total + one, 0);

/** Whether any of the texts contains what the user has searched for, in any case. */
export const matchesSearch = (texts, search) => texts.some((text) => text.toLowerCase().includes(search.toLowerCase()));

/**
 * Gives each bar of a chart the first `lane` in which it overlaps no other. The bars must be in the order of their
 * `start`. One without an `end` goes on.
 */
export function withLanes(bars) {
  const laneEnds = [];
  return bars.map((bar) => {
    const free = laneEnds.findIndex((end) => end <= bar.start);
    const lane = free < 0 ? laneEnds.length : free;
    laneEnds[lane] = bar.end ?? Infinity;
    return { ...bar, lane };
  });
}
