// The page that shows the gateway's OpenAPI document.

import { h, update } from "../dom.js";
import { card, note, table } from "../widgets.js";

export function reference(scope) {
  const body = h("div", { class: "stack" });
  scope.repeat(async () => {
    const api = await scope.get("openapi.json");
    const operations = Object.entries(api.paths).flatMap(([path, methods]) =>
      Object.entries(methods).map(([method, operation]) => ({ path, method, ...operation })),
    );
    const groups = [...Map.groupBy(operations, (operation) => operation.tags[0])];
    update(
      body,
      note(api.info.description),
      groups.map(([tag, group]) =>
        card(
          tag,
          group.map((one) => describe(one, api.components.schemas)),
        ),
      ),
    );
    return false;
  });
  return [h("h1", {}, "HTTP API"), body];
}

/** A collapsed section. Its content is made only when it is opened, since schemas nest deeply. */
function folded(summary, content) {
  const details = h("details", {}, h("summary", {}, summary));
  details.addEventListener("toggle", () => details.append(h("div", { class: "nested" }, content())), { once: true });
  return details;
}

function describe(operation, schemas) {
  const { method, path, summary, description, parameters = [], requestBody, responses, "x-role": role } = operation;
  function typeOf(schema) {
    const name = schema.$ref?.split("/").at(-1);
    if (name) return folded(name, () => propertiesOf(schemas[name]));
    const options = schema.anyOf?.map(typeOf) ?? schema.enum;
    if (options) return options.map((option, at) => [at > 0 && " or ", option]);
    if (schema.items) return ["list of ", typeOf(schema.items)];
    if (schema.additionalProperties instanceof Object) return ["map of ", typeOf(schema.additionalProperties)];
    return schema.format ?? schema.type ?? "any";
  }
  const listed = (rows) =>
    table(
      rows,
      (row) => row.name,
      {
        "Name|id": (row) => row.name,
        "Default|id": (row) => (row.required ? "required" : JSON.stringify(row.schema.default)),
        "Type|wide": (row) => typeOf(row.schema),
      },
      "No fields.",
    );
  const propertiesOf = ({ description, properties = {}, required = [] }) => [
    description && note(description),
    listed(Object.entries(properties).map(([name, schema]) => ({ name, schema, required: required.includes(name) }))),
  ];
  const contentOf = (title, { content }) =>
    Object.entries(content).map(([type, { schema }]) => [
      h("h3", {}, `${title}: ${type}`),
      schema?.$ref && propertiesOf(schemas[schema.$ref.split("/").at(-1)]),
    ]);
  const heading = [
    h("b", { class: `method ${method}` }, method.toUpperCase()),
    h("code", {}, path),
    h("span", { class: "note" }, summary),
  ];
  return folded(heading, () => [
    description && note(description),
    note(role === "anyone" ? "It takes no user's token." : `The least role is ${role}.`),
    parameters.length > 0 && [h("h3", {}, "Parameters"), listed(parameters)],
    requestBody && contentOf("Body", requestBody),
    contentOf("Reply", responses[200]),
  ]);
}
