// Swagger UI, kept from making up and colouring the 150,528 values of a photograph.

import { authorization } from "./key.js";
import { ask } from "./text.js";

const MOST_MADE_UP = 1024;
const MOST_WRITTEN = 4e6;
const MOST_SHOWN = 20000;
const REPEATED = "x-repeated-example";

const product = (sizes) => sizes.reduce((total, size) => total * size, 1);
const axes = (schema) => (schema?.items ? [schema, ...axes(schema.items)] : []);

function lighten(node) {
  if (node === null || typeof node !== "object") return;
  const sizes = axes(node).map((axis) => axis.minItems ?? 1);
  if (product(sizes) > MOST_MADE_UP) {
    node.description = `Of shape [${axes(node).map((axis) => axis.minItems ?? "any").join(", ")}]`;
    for (const axis of axes(node)) delete axis.minItems;
  }
  if (REPEATED in node) node.example = { [REPEATED]: node[REPEATED] };
  Object.entries(node).forEach(([key, value]) => key === "example" || key === REPEATED || lighten(value));
}

// On one line, which a browser lays out far faster than a line for each value.
function writeOut(value) {
  if (Array.isArray(value)) return `[${value.map(writeOut)}]`;
  if (typeof value !== "object") return JSON.stringify(value);
  if (!Array.isArray(value.shape)) return `{${Object.entries(value).map(([key, each]) => `${JSON.stringify(key)}:${writeOut(each)}`)}}`;
  const { data, ...about } = value;
  const count = product(about.shape);
  if (count > MOST_WRITTEN) return JSON.stringify(`${count} values, too many for a browser: send them as binary data`);
  const repeat = (text, times) => `[${Array(times).fill(text)}]`;
  const one = JSON.stringify(data[0]);
  if (!about.datatype) return about.shape.reduceRight(repeat, one);
  return `${JSON.stringify(about).slice(0, -1)},"data":${repeat(one, count)}}`;
}

// Only what is drawn is cut short. Download and Copy get the whole.
const shortenedText = () => ({
  wrapComponents: {
    SyntaxHighlighter: (Usual, { React }) => ({ children: text, ...rest }) => React.createElement(Usual, rest, (
      text?.length > MOST_SHOWN ? `${text.slice(0, MOST_SHOWN)}\n\n... and ${text.length - MOST_SHOWN} more characters` : text
    )),
  },
});

// Its player would fetch the address anew, with a GET and no key.
const playedSound = () => ({
  wrapComponents: {
    responseBody: (Usual, { React }) => (props) => {
      const sound = props.contentType?.startsWith("audio/") && props.content;
      const url = React.useMemo(() => sound && URL.createObjectURL(sound), [sound]);
      React.useEffect(() => () => URL.revokeObjectURL(url), [url]);
      return React.createElement(Usual, { ...props, url: url || props.url });
    },
  },
});

const repeatedExamples = () => ({
  afterLoad() {
    const usual = this.fn.getSampleSchema;
    this.fn.getSampleSchema = (schema, type, config, example) => {
      const repeated = (example?.toJS?.() ?? example)?.[REPEATED];
      return repeated ? writeOut(repeated) : usual(schema, type, config, example);
    };
  },
});

try {
  const spec = await ask("openapi.json", 120);
  lighten(spec);
  // Its reader of 3.1 is several times slower, and shows these schemas no better.
  spec.openapi = "3.0.3";
  SwaggerUIBundle({
    spec,
    dom_id: "#swagger",
    deepLinking: true,
    plugins: [repeatedExamples, shortenedText, playedSound],
    syntaxHighlight: false,
    defaultModelsExpandDepth: -1,
    // It would otherwise send the document's address to an online validator.
    validatorUrl: null,
    // Only what is sent has the key, and not the command that is shown.
    showMutatedRequest: false,
    requestInterceptor: (request) => ({ ...request, headers: { ...authorization(), ...request.headers } }),
  });
} catch (error) {
  if (error.status === 401) location.replace("./#docs");
  else document.body.textContent = `The server gave no description of its API: ${error.message}`;
}
