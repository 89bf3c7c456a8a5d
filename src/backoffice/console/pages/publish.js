// Sends a test message.

import { send } from "../api.js";
import { toast } from "../dialog.js";
import { h } from "../dom.js";
import { plural } from "../format.js";
import {
  checkbox,
  field,
  fieldGroup,
  fieldRow,
  form,
  input,
  numberIn,
  select,
  submitButton,
  textArea,
} from "../forms.js";

/** @import { View } from "../types.js" */

/** @param {string} text lines of `Name: value` */
function parseHeaders(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  const pairs = lines.map((line) => {
    const [, name, value] = line.match(/^([^:]+):\s*(.*)$/s) ?? [];
    if (!name) throw new Error(`the header "${line}" has no name and colon; write it as Name: value`);
    return [name.trim(), value];
  });
  return Object.fromEntries(pairs);
}

/** @returns {View} */
export function publishPage() {
  const kind = select({ subject: "Subject", channel: "Channel" });
  const address = input({ required: true, placeholder: "quotes.ACME" });
  const encoding = select({ payload: "Text", payload_base64: "Base64" });
  const payload = textArea({ rows: 5 });
  const headers = textArea({ rows: 2, placeholder: "Content-Type: application/json" });
  const [persistent, queue, latest] = [checkbox(), checkbox(), checkbox()];
  const [qos, priority] = [input({ type: "number", min: 0, max: 9 }), input({ type: "number", min: 0, max: 9 })];
  const [ttl, delay, at, scheduleId, orderKey] = [input(), input(), input(), input(), input()];

  async function publish() {
    const { backlogs } = await send("POST", "publish", {
      [kind.value]: address.value,
      [encoding.value]: payload.value,
      headers: parseHeaders(headers.value),
      // What is left out is for the policies to decide.
      persistent: persistent.checked || undefined,
      queue: queue.checked || undefined,
      latest: latest.checked || undefined,
      qos: numberIn(qos),
      priority: numberIn(priority),
      ttl: ttl.value.trim() || undefined,
      delay: delay.value.trim() || undefined,
      at: at.value.trim() || undefined,
      schedule_id: scheduleId.value || undefined,
      order_key: orderKey.value || undefined,
    });
    if (delay.value.trim() || at.value.trim()) return toast(`Scheduled for ${address.value}`);
    toast(`Published to ${address.value}${backlogs ? `, and kept in ${plural(backlogs, "backlog")}` : ""}`);
  }

  const fields = [
    fieldRow(field("Address", address), field("Kind", kind), field("Encoding", encoding)),
    field("Payload", payload),
    field("Headers", headers, "One on each line."),
    fieldGroup(
      "Choices, where the policies should not decide",
      fieldRow(
        field("Queue", queue, "One subscriber gets it."),
        field("Persistent", persistent, "On disk before it is sent on."),
        field("Latest", latest, "Kept as the last value."),
      ),
      fieldRow(
        field("QoS", qos, "0 to 9. Below 9 may be shed, the lowest first."),
        field("Priority", priority, "0 to 9. The highest is sent first."),
        field("Time to live", ttl, "Such as 30s or 5m."),
      ),
    ),
    fieldGroup(
      "Scheduling",
      fieldRow(
        field("Delay", delay, "Such as 10m."),
        field("Deliver at", at, "Such as 2030-01-31T09:00:00Z."),
        field("Schedule ID", scheduleId, "Replaces the scheduled message that has it."),
        field("Order key", orderKey, "One message with it is out at a time."),
      ),
    ),
  ];
  return { content: h("section", { class: "card sheet" }, form(publish, fields, submitButton("Publish"))) };
}
