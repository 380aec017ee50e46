// Lays out a workflow's boxes in columns, so that each edge runs to the right and none passes behind a box.

import { sum } from "../lists.js";

/** The size of a box, and the distance from one column's left edge to the next one's. */
export const WIDTH = 184;
export const HEIGHT = 46;
export const COLUMN_SPACING = 230;
const GAP = 12;
const MARGIN = 12;
/** In a graph that is taller than this, the columns begin at the top, where the user looks first. */
const CENTRED_UP_TO = 700;
/** Waypoints can number the boxes times the columns. Beyond this many, edges go straight, behind other boxes. */
const MOST_WAYPOINTS = 20_000;

/**
 * Gives the places, and the edges between them. A place has an `x` and the `y` of its middle. It either shows a `box`,
 * or is a waypoint that carries edges across its column.
 */
export function layOut(boxes) {
  const columns = [];
  const placeOf = new Map();
  const nextWaypoint = new Map();

  function put(place) {
    (columns[place.column] ??= []).push(place);
    return place;
  }
  function extendTo(place, column) {
    while (place.column < column) {
      if (!nextWaypoint.has(place)) nextWaypoint.set(place, put({ above: [place], column: place.column + 1 }));
      place = nextWaypoint.get(place);
    }
    return place;
  }
  const hasWaypoints = countWaypoints(boxes) <= MOST_WAYPOINTS;
  for (const box of boxes) {
    const parents = box.above.map((parent) => placeOf.get(parent));
    const above = hasWaypoints ? parents.map((parent) => extendTo(parent, box.column - 1)) : parents;
    placeOf.set(box, put({ box, column: box.column, above }));
  }

  const room = (place) => (place.box ? HEIGHT : 0) + GAP;
  const heightOf = (column) => sum(column.map(room));
  // A column is sorted by the mean height of each place's parents, so that few edges cross.
  const level = (place) => sum(place.above.map((parent) => parent.y)) / (place.above.length || 1);
  const height = columns.reduce((highest, column) => Math.max(highest, heightOf(column)), 0);
  columns.forEach((column, at) => {
    let top = MARGIN + (height > CENTRED_UP_TO ? 0 : (height - heightOf(column)) / 2);
    for (const place of column) place.level = level(place);
    for (const place of column.sort((one, other) => one.level - other.level)) {
      Object.assign(place, { x: MARGIN + at * COLUMN_SPACING, y: top + room(place) / 2 });
      top += room(place);
    }
  });
  const places = columns.flat();
  return {
    places: places.filter((place) => place.box),
    edges: places.flatMap((to) => to.above.map((from) => ({ from, to }))),
    width: Math.max(0, columns.length - 1) * COLUMN_SPACING + WIDTH + 2 * MARGIN,
    height: height + 2 * MARGIN,
  };
}

function countWaypoints(boxes) {
  // The boxes are in the order of their columns, so the last child of each is its farthest.
  const skipped = new Map();
  for (const box of boxes) for (const parent of box.above) skipped.set(parent, box.column - parent.column - 1);
  return sum([...skipped.values()]);
}
