// The review page starts here.
//
// Input (keys, typing, pointer, doubles, search) calls actions. Those change the state, and put steps in the outbox, from
// where sync sends them. The page is drawn from the state alone (tiles, panels, run).

import { ignoreDoubles } from "./doubles.js";
import { listenToKeys } from "./keys.js";
import { drawPanels } from "./panels.js";
import { listenToPointer } from "./pointer.js";
import { drawRun, followEarlierRun } from "./run.js";
import { notify, subscribe } from "./state.js";
import { keepTrying, load } from "./sync.js";
import { drawTiles } from "./tiles.js";

for (const draw of [drawTiles, drawPanels, drawRun]) subscribe(draw);
addEventListener("error", (event) => notify(`That did not work: ${event.message}`)); // such as storage that is full
ignoreDoubles();
listenToKeys();
listenToPointer();
followEarlierRun();
load().then(keepTrying);
