// Lays out a workflow's graph in columns, so that each edge runs to the right and none passes behind a node.

export const [WIDTH, HEIGHT, ACROSS] = [150, 42, 200];
const GAP = 12;
const CENTRED_UP_TO = 700;

/**
 * Gives a list of places. Each has an `x`, the `y` of its middle, and in `above` the places in the previous column that
 * have an edge to it. A place either shows a `node`, or is a waypoint that carries edges across its column.
 */
export function layOut(nodes) {
  const places = link(nodes);
  const columns = [];
  const waypoints = new Map();

  function extendTo(place, column) {
    while (place.column < column) {
      if (!waypoints.has(place)) waypoints.set(place, put({ above: [place], column: place.column + 1 }));
      place = waypoints.get(place);
    }
    return place;
  }
  function put(place) {
    (columns[place.column] ??= []).push(place);
    return place;
  }
  function assignColumn(place) {
    if (place.column !== undefined) return place.column;
    const column = Math.max(0, ...place.above.map((parent) => 1 + assignColumn(parent)));
    put(Object.assign(place, { column, above: place.above.map((parent) => extendTo(parent, column - 1)) }));
    return column;
  }
  places.forEach(assignColumn);

  const room = (place) => (place.node ? HEIGHT : 0) + GAP;
  const heightOf = (column) => column.reduce((sum, place) => sum + room(place), 0);
  const level = (place) => place.above.reduce((sum, parent) => sum + parent.y, 0) / (place.above.length || 1);
  const height = Math.max(0, ...columns.map(heightOf));
  columns.forEach((column, at) => {
    let top = height > CENTRED_UP_TO ? 0 : (height - heightOf(column)) / 2;
    for (const place of column.sort((one, other) => level(one) - level(other))) {
      Object.assign(place, { x: 2 + at * ACROSS, y: top + room(place) / 2 });
      top += room(place);
    }
  });
  return { places: columns.flat(), width: Math.max(0, columns.length - 1) * ACROSS + WIDTH + 4, height };
}

/** Finds the edges. A node that contains others points to the first of them, and the last point to its children. */
function link(nodes) {
  // A node with very many parents comes in several parts.
  const parts = [...Map.groupBy(nodes, (node) => node.id)];
  const places = new Map(
    parts.map(([id, same]) => [id, { node: same[0], parents: same.flatMap((one) => one.parents) }]),
  );
  const inside = Map.groupBy(places.values(), (place) => place.node.within);
  const withChildren = new Set(nodes.flatMap((node) => node.parents));
  // A final node names no parents, and runs after all the others.
  for (const place of places.values()) {
    if (!place.node.final) continue;
    const others = inside.get(place.node.within).filter(({ node }) => !node.final && !withChildren.has(node.id));
    place.parents = others.map(({ node }) => node.id);
    for (const id of place.parents) withChildren.add(id);
  }
  function endsOf(place) {
    const last = (inside.get(place.node.id) ?? []).filter((inner) => !withChildren.has(inner.node.id));
    return last.length ? last.flatMap(endsOf) : [place];
  }
  for (const place of places.values()) {
    const parents = place.parents.filter((id) => places.has(id)).flatMap((id) => endsOf(places.get(id)));
    const holder = places.get(place.node.within);
    place.above = parents.length || !holder ? [...new Set(parents)] : [holder];
  }
  return [...places.values()];
}
