// The views beside the graph, in the order of their tabs and keys.

import { Changes } from "./changes.js";
import { Compare } from "./compare.js";
import { Files } from "./files.js";
import { Prompts } from "./prompts.js";
import { Search } from "./search.js";
import { Step } from "./step.js";

export const VIEWS = { Step, Files, Changes, Compare, Prompts, Search };
