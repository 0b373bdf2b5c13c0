import { drawExperts } from "./experts.js";

const MAP_INTERVAL_MS = 200;
const element = (id) => document.getElementById(id);
const [log, prompt, status] = ["log", "prompt", "status"].map(element);
const messages = [];
let running = null;

async function request(path, options = {}) {
  const response = await fetch(path, { ...options, headers: { authorization: `Bearer ${element("key").value}` } });
  if (response.status === 401) element("key").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (pending + read.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: {"))) yield JSON.parse(line.slice("data: ".length));
  }
}

// All text goes in as text nodes, so nothing that the model writes is markup.
function write(paragraph, text) {
  const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  paragraph.append(text);
  if (wasAtEnd) log.scrollTop = log.scrollHeight;
}

function addParagraph(className, text = "") {
  const paragraph = log.appendChild(Object.assign(document.createElement("p"), { className, textContent: text }));
  log.scrollTop = log.scrollHeight;
  return paragraph;
}

async function stream(history, reasoning, answer) {
  const options = { include_usage: true, continuous_usage_stats: true };
  const body = JSON.stringify({ messages: history, stream: true, stream_options: options });
  const response = await request("v1/chat/completions", { method: "POST", body, signal: running.signal });
  let first = null;
  for await (const { error, choices, usage } of chunks(response)) {
    if (error) throw new Error(error.message);
    const delta = choices[0]?.delta ?? {};
    if (delta.reasoning_content) write(reasoning, delta.reasoning_content);
    if (delta.content) write(answer, delta.content);
    if (choices[0]?.finish_reason === "length") addParagraph("error", "The reply reached its limit.");
    const tokens = usage?.completion_tokens;
    if (!tokens) continue;
    first ??= { tokens, time: performance.now() };
    const speed = ((tokens - first.tokens) * 1000) / (performance.now() - first.time);
    status.value = `${tokens} tokens` + (speed > 0 && speed < Infinity ? `, ${speed.toFixed(1)} tokens/s` : "");
  }
}

async function send() {
  const question = { role: "user", content: prompt.value };
  if (running || !question.content.trim()) return;
  setRunning(new AbortController());
  followExperts(running);
  prompt.value = "";
  status.value = "Reading…";
  addParagraph("user", question.content);
  const [reasoning, answer] = ["reasoning", "assistant"].map((kind) => addParagraph(kind));
  try {
    await stream([...messages, question], reasoning, answer);
  } catch (error) {
    if (error.name === "AbortError") status.value = `Stopped. ${status.value.replace("Reading…", "")}`;
    else addParagraph("error", error.message);
  }
  const reply = { role: "assistant", content: answer.textContent, reasoning_content: reasoning.textContent };
  if (!answer.isConnected) status.value = "";
  else if (reply.content || reply.reasoning_content) messages.push(question, reply);
  else [prompt.value, status.value] = [prompt.value || question.content, ""];
  setRunning(null);
}

function setRunning(controller) {
  running = controller;
  element("send").hidden = Boolean(running);
  element("stop").hidden = !running;
  prompt.focus();
}

// A map that cannot be had leaves the chat as it is, which reports the same fault.
const showExperts = () => request("experts").then(async (response) => drawExperts(await response.json()), () => {});

// Each map makes the model wait for its queue, so one is asked for only during a reply, and only if it can be seen.
async function followExperts(reply) {
  do {
    await new Promise((resolve) => setTimeout(resolve, MAP_INTERVAL_MS));
    if (!document.hidden) await showExperts();
  } while (running === reply);
}

async function showModel() {
  showExperts();
  try {
    const [model] = (await (await request("v1/models")).json()).data;
    element("model").textContent = `${model.id} · ${model.context_length.toLocaleString("en")} tokens of context`;
  } catch (error) {
    element("model").textContent = error.message;
  }
}

element("form").onsubmit = (event) => {
  event.preventDefault();
  send();
};
prompt.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
};
element("stop").onclick = () => running?.abort();
element("clear").onclick = () => {
  running?.abort();
  messages.length = 0;
  log.replaceChildren();
  status.value = "";
};
element("key").onchange = showModel;
showModel();
