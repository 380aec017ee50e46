// The list of workflows, and the page of one workflow with its graph.

import { h, update } from "../dom.js";
import { countsText, dateAndTime, now } from "../format.js";
import { Explorer } from "../graph/explorer.js";
import { failures } from "../graph/failures.js";
import { badge, link, note, pager, pageTitle, subject, table } from "../widgets.js";
import { jobButtons } from "./job/changes.js";

/** A graph of several pages is read again when its counts change, and otherwise after this long. */
const REREAD_SECONDS = 20;

export function workflows(scope, { after }) {
  const list = h("div", { class: "card" });
  scope.repeat(async () => {
    const page = await scope.get("workflows", { after });
    const columns = {
      "Id|id": (one) => link(`workflows/${one.id}`, {}, one.id),
      "Name|name": (one) => one.name,
      State: (one) => badge(one.state),
      User: (one) => one.owner,
      "Submitted|time": (one) => dateAndTime(one.submitted_at),
      "Nodes|wide": (one) => countsText(one.counts),
    };
    update(
      list,
      table(page.workflows, (one) => one.id, columns, "No workflow has been submitted."),
      pager(after && link("workflows", {}, "First"), page.next && link("workflows", { after: page.next }, "Next")),
    );
  }, 2000);
  return [h("h1", {}, "Workflows"), list];
}

export function workflow(scope, query, id) {
  const title = h("div", { class: "row" });
  const counts = note();
  const explorer = new Explorer(query);
  const failed = failures(scope, id, explorer);
  let read = {};
  scope.repeat(async () => {
    let [page] = await Promise.all([scope.get(`workflows/${id}/graph`), scope.identified()]);
    const whole = page.workflow;
    update(title, subject(whole.name, whole.state, jobButtons(scope, { ...whole, workflow: whole.id })));
    update(counts, countsText(whole.counts));
    const firstPage = JSON.stringify(page);
    if (firstPage === read.firstPage && (whole.ended_at || now() < read.at + REREAD_SECONDS)) return;
    let nodes = page.nodes;
    while (page.next) {
      page = await scope.get(`workflows/${id}/graph`, { after: page.next });
      nodes = nodes.concat(page.nodes);
    }
    explorer.show(nodes);
    await failed.show(whole, nodes);
    read = { firstPage, at: now() };
  });
  return [pageTitle(`Workflow ${id}`, title), counts, failed.card, ...explorer.cards];
}
