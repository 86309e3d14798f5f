// Building elements, and spelling numbers. Text enters the page through `element` alone, and never as markup.

const SEVERITY = { pass: 0, warning: 1, error: 2 };
const UNFOLDED_AT_ONCE = 500; // items of a list; 100,000 elements would stall the page

/** `element("p.note", {title: "…"}, "text", child)`. The properties are optional, and absent children are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.filter(Boolean).join(" ");
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  return fill(node, ...children);
}

/** Replaces the children of `node`. */
function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(2)) {
    if (child) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

/** Escapes control characters: they are invisible, and some reverse the text that follows them. */
function printable(text) {
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const withCommas = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${withCommas(count)} ${noun}${count === 1 ? "" : "s"}`;
const capitalized = (text) => text[0].toUpperCase() + text.slice(1);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Formats a number as the terminal does: 1.2e-07. NaN stands for "not measured". */
function scientific(value) {
  if (Number.isNaN(value)) return "";
  if (value === 0 || value === Infinity) return value ? "∞" : "0";
  return value.toExponential(1).replace(/e([+-])(\d)$/, "e$10$2");
}

/** A bar whose length grows with the error's exponent, from 1e-9 up to 1. */
function errorBar(error, tone) {
  const bar = element(`span.${tone}`);
  bar.style.width = `${error > 0 ? clamp((Math.log10(error) + 9) / 9, 0.03, 1) * 100 : 0}%`;
  return element("span.bar", bar);
}

/** Builds a verdict's icon. It has a shape as well as a colour, for readers who cannot tell red from green. */
function verdictMark(verdict) {
  return element(`span.mark.${verdict}`, { title: verdict }, { pass: "✓", warning: "!", error: "✕" }[verdict]);
}

/** A name on one line. Where room is short, its start goes first, and its numbers stay: they tell the layers apart. */
function shortName(name) {
  const texts = name.split(/((?<![^.])[^.]{1,8}\.\d+|\d+)(?=\.|$)/u); // such as `layers.12`, at the odd indices
  const parts = texts.map((text, index) => {
    if (index % 2 || text.length <= 8) return text && element("span", text);
    const place = index === 0 ? "start" : index < texts.length - 1 ? "middle" : "end";
    return element(`span.cut.${place}`, element("bdi", { dir: "ltr" }, text));
  });
  return element("span.name", parts);
}

/** The first `listed` items, each made by `build`, and a button that says how many more there are and adds some. */
function foldedList(items, listed, build) {
  let shown = 0;
  const more = element("button.more", { onclick: () => more.before(...take(UNFOLDED_AT_ONCE)) });
  const take = (count) => {
    const nodes = items.slice(shown, (shown += count)).map(build);
    const rest = items.length - shown;
    if (rest > UNFOLDED_AT_ONCE) fill(more, `Show ${UNFOLDED_AT_ONCE} of ${withCommas(rest)} more`);
    else fill(more, rest > 0 && `Show ${rest} more`).hidden = rest <= 0;
    return nodes;
  };
  return [...take(listed), ...(items.length > listed ? [more] : [])];
}

/** Copies the text of `node`. `navigator.clipboard` is missing where a CI server sends the page over plain HTTP. */
function copyButton(node) {
  const button = element("button.copy", { ariaLive: "polite", onblur: () => fill(button, "Copy") }, "Copy");
  button.onclick = () => {
    getSelection().selectAllChildren(node);
    fill(button, document.execCommand("copy") ? "Copied" : "Press Ctrl+C");
  };
  return button;
}

const darkScheme = matchMedia("(prefers-color-scheme: dark)");

/** Calls `paint(context, width, height)` whenever the size or the colours change. Returns a function that does so too. */
function keepPainted(canvas, paint) {
  const repaint = () => {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const context = canvas.getContext("2d");
    context.scale(devicePixelRatio, devicePixelRatio);
    context.font = `11px ${colour("sans")}`;
    paint(context, width, height);
  };
  canvas.repaint = repaint;
  new ResizeObserver(repaint).observe(canvas);
  return repaint;
}

darkScheme.addEventListener("change", () => document.querySelectorAll("canvas").forEach((canvas) => canvas.repaint()));
