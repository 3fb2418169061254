// The table of functions by member.
/** @import { Row } from "./matrix-data.js" */
import { members, summary } from "./data.js";
import { median, runsOfMembers, total } from "./difference.js";
import { button, byId, clamp, fill, hideTip, make, onKeys, showTip } from "./dom.js";
import { againstMedian, amount, counted, memberInFull, percent } from "./format.js";
import { computeMatrix } from "./matrix-data.js";
import { LEVEL_COLOURS, blank, colour, fillBox } from "./paint.js";
import { select, state, watch } from "./state.js";
import { flagged } from "./verdict.js";

const FIRST_FUNCTIONS = 8;
/** With the share. */
const NAMES_WIDTH = 160;
/** With the median. */
const STRIP_WIDTH = 320;
const STRIP_HEIGHT = 22;

let mostFunctions = FIRST_FUNCTIONS;
/** The one cell that Tab stops at. */
let tabStop = "";

/** All members if they fit. Or else the selected and the flagged, beside a strip that has them all. */
function chooseColumns() {
  const spare = byId("matrix-box").clientWidth - NAMES_WIDTH;
  const longest = members.reduce((most, { name }) => Math.max(most, name.length), 0);
  const least = clamp(longest * 7.5 + 34, 70, 130);
  if (members.length * least <= spare) return { columns: [...members.keys()], width: clamp((spare - 60) / members.length, least, 150) };
  const room = clamp(Math.floor((spare - STRIP_WIDTH) / least), 1, 4);
  const first = flagged.slice(0, room);
  return { columns: state.member === null || first.includes(state.member) ? first : [...first.slice(0, room - 1), state.member], width: least };
}

/** @param {Row} row */
const functionOf = (row) => (row.kind === "function" ? row.name : null);

/**
 * @param {Row} row
 * @param {number} member
 */
function describeMember(row, member) {
  const difference = row.mostDistant([member]);
  const lines = [row.name, `${memberInFull(member)}: ${amount(state.measure, difference.value)}`];
  return members.length > 1 ? [...lines, againstMedian(state.measure, difference)] : lines;
}

/**
 * @param {Row} row
 * @param {number} member
 * @param {boolean} isCovered
 */
function memberCell(row, member, isCovered) {
  const { value, level } = row.mostDistant([member]);
  const lines = isCovered ? describeMember(row, member) : [row.name, `${memberInFull(member)}: not covered`];
  const attributes = { "data-level": level, "data-weight": value, "aria-label": lines.join(", "), class: isCovered ? "cell" : "cell gap" };
  const cell = button(attributes, () => select({ member, function: functionOf(row) }), isCovered && (value ? amount(state.measure, value) : "–"));
  cell.addEventListener("pointermove", (event) => showTip(event, lines));
  return make("td", {}, cell);
}

/**
 * Every member, a few pixels each. Enter selects the most distant of all.
 * @param {Row} row
 * @param {string[]} colours
 */
function stripCell(row, colours) {
  const canvas = make("canvas");
  const worst = row.mostDistant([...members.keys()]).member;
  let stripes = [row.mostDistant([worst])];
  /** @param {MouseEvent} event */
  const pointedAt = ({ offsetX }) => stripes[clamp(Math.floor((offsetX / canvas.clientWidth) * stripes.length), 0, stripes.length - 1)].member;
  const strip = make("button", { type: "button", class: "strip", "aria-label": `Most distant: ${describeMember(row, worst).join(", ")}` }, canvas);
  strip.addEventListener("click", (event) => select({ member: event.detail ? pointedAt(event) : worst, function: functionOf(row) }));
  strip.addEventListener("pointermove", (event) => showTip(event, describeMember(row, pointedAt(event))));
  const paint = () => {
    const width = strip.clientWidth;
    stripes = runsOfMembers(Math.max(1, Math.floor(width / 4))).map(row.mostDistant);
    const pen = blank(canvas, width, STRIP_HEIGHT);
    const [each, top] = [width / stripes.length, Math.max(...stripes.map(({ value, expected }) => Math.max(value, expected)))];
    // The height says what the colour does, for those who cannot tell the colours apart.
    stripes.forEach(({ level, value }, index) => {
      pen.fillStyle = colours[level + 3];
      fillBox(pen, index * each, (STRIP_HEIGHT - 1) * (1 - value / (top || 1)), (index + 1) * each - 1, STRIP_HEIGHT);
    });
  };
  return { cell: make("td", {}, strip), paint };
}

/** @param {Row} row */
function nameCell(row) {
  const name = functionOf(row);
  if (name === null) return make("th", { scope: "row" }, make("span", { class: "name" }, make("span", {}, row.name)));
  const isSelected = name === state.function;
  const attributes = { class: "name", "aria-pressed": isSelected, title: `${name} in ${row.module}` };
  const toggle = () => select({ function: isSelected ? null : name });
  return make("th", { scope: "row" }, button(attributes, toggle, make("code", {}, name), make("small", {}, row.module)));
}

/** @param {number} member */
function memberHeading(member) {
  const isSelected = member === state.member;
  const attributes = { "aria-pressed": isSelected, title: memberInFull(member), class: flagged.includes(member) ? "flagged" : "" };
  const toggle = () => select({ member: isSelected ? null : member });
  return make("th", { scope: "col", class: "member" }, button(attributes, toggle, make("span", {}, members[member].name)));
}

const buttonsByRow = () => [...byId("matrix").querySelectorAll("tr")].map((row) => [...row.querySelectorAll("button")]).filter((row) => row.length);

function drawMatrix() {
  const { rows, covered, hasMore } = computeMatrix(mostFunctions);
  const { columns, width } = chooseColumns();
  const hasStrip = columns.length < members.length;
  const whole = total(rows[rows.length - 1].values);
  const colours = LEVEL_COLOURS.map((name) => colour(name === "same" ? "stripe" : name.replace(/-1/, "-2")));
  const strips = hasStrip ? rows.map((row) => stripCell(row, colours)) : [];
  /** @type {(text: string, kind: string) => HTMLElement} */
  const heading = (text, kind) => make("th", { scope: "col", class: kind }, text);
  const head = make("tr", {}, heading("Function", "names"), heading("Share", "share"), hasStrip && heading("Median", "median"));
  head.append(...columns.map(memberHeading), ...(hasStrip ? [heading(`All ${counted(members.length, summary.by)}`, "all")] : []));
  const body = rows.map((row, index) =>
    make(
      "tr",
      { class: row.kind, "data-weight": total(row.values) },
      nameCell(row),
      make("td", { class: "number share" }, percent(total(row.values) / whole)),
      hasStrip && make("td", { class: "number median" }, amount(state.measure, median(row.values.filter((_, member) => covered[member] > 0)))),
      ...columns.map((member) => memberCell(row, member, covered[member] > 0)),
      hasStrip && strips[index].cell,
    ),
  );
  [head, ...body].forEach((line, row) => {
    line.querySelectorAll("button").forEach((each, column) => {
      each.dataset.key = `${row} ${each.classList.contains("strip") ? "strip" : column}`;
      each.tabIndex = -1;
    });
  });
  byId("matrix").style.setProperty("--column", `${width}px`);
  fill(byId("matrix"), [make("thead", {}, head), make("tbody", {}, ...body)]);
  const all = buttonsByRow().flat();
  (all.find((each) => each.dataset.key === tabStop) ?? all[0]).tabIndex = 0;
  for (const { paint } of strips) paint();

  const more = byId("more-functions");
  more.hidden = !hasMore && mostFunctions === FIRST_FUNCTIONS;
  more.textContent = hasMore ? "Show more functions" : "Show fewer functions";
  more.onclick = () => {
    mostFunctions = hasMore ? mostFunctions * 4 : FIRST_FUNCTIONS;
    drawMatrix();
  };
}

/**
 * Rows differ at their left, so a column is counted from the right.
 * @param {number} down
 * @param {number} right
 */
const moveInMatrix = (down, right) => () => {
  const rows = buttonsByRow();
  const row = rows.findIndex((each) => each.some((cell) => cell === document.activeElement));
  const fromRight = rows[row].length - rows[row].findIndex((cell) => cell === document.activeElement);
  const next = rows[clamp(row + down, 0, rows.length - 1)];
  next[clamp(next.length - fromRight + right, 0, next.length - 1)].focus();
};

export function startMatrix() {
  const table = byId("matrix");
  watch(["measure", "member", "time", "function"], drawMatrix);
  table.addEventListener("pointerout", hideTip);
  table.addEventListener("focusin", ({ target }) => {
    for (const each of buttonsByRow().flat()) {
      each.tabIndex = each === target ? 0 : -1;
      if (each === target) tabStop = each.dataset.key ?? "";
    }
  });
  onKeys(table, {
    ArrowUp: moveInMatrix(-1, 0),
    ArrowDown: moveInMatrix(1, 0),
    ArrowLeft: moveInMatrix(0, -1),
    ArrowRight: moveInMatrix(0, 1),
    Home: moveInMatrix(0, -Infinity),
    End: moveInMatrix(0, Infinity),
  });
}
