// Building elements, and spelling numbers. Text enters the page through `element` alone, and never as markup.

const SEVERITY = { pass: 0, warning: 1, error: 2 };

/** `element("p.note", {title: "…"}, "text", child)`. The properties are optional, and absent children are left out. */
function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.filter(Boolean).join(" ");
  if (children[0]?.constructor === Object) Object.assign(node, children.shift());
  return fill(node, ...children);
}

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(2)) {
    if (child) node.append(child instanceof Node ? child : printable(child));
  }
  return node;
}

/** With control characters spelled out: they are invisible, and some reverse the text that follows them. */
function printable(text) {
  return String(text).replace(/[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length <= 2 ? `\\x${code.padStart(2, "0")}` : `\\u${code.padStart(4, "0")}`;
  });
}

const byId = (id) => document.getElementById(id);
const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const grouped = (count) => count.toLocaleString("en-US");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;
const sentence = (text) => text[0].toUpperCase() + text.slice(1);
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** As the terminal spells it: 1.2e-07. NaN stands for "not measured". */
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

/** A shape as well as a colour, for readers who cannot tell red from green. */
function verdictMark(verdict) {
  return element(`span.mark.${verdict}`, { title: verdict }, { pass: "✓", warning: "!", error: "✕" }[verdict]);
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
