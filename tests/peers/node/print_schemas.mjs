// Prints the specification's JSON Schemas, oldest first. The conformance suite bundles them and exports none.
import { readFileSync } from "node:fs";
import { runInNewContext } from "node:vm";

const bundle = readFileSync(new URL("node_modules/@modelcontextprotocol/conformance/dist/index.js", import.meta.url), "utf8");

function literalAt(start) {
  for (let end = bundle.indexOf("}}}", start); end >= 0; end = bundle.indexOf("}}}", end + 1)) {
    try {
      return runInNewContext(`(${bundle.slice(start, end + 3)})`);
    } catch (error) {
      if (error.name !== "SyntaxError") throw error;
    }
  }
  throw new Error("a schema in the conformance suite's bundle has no end");
}

const starts = bundle.matchAll(/\{\$schema:`[^`]+`,(?:definitions|\$defs):\{Annotations:/g);
console.log(JSON.stringify([...starts].map((start) => literalAt(start.index))));
