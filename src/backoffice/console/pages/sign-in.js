// Asks for a name and a password.

import { h } from "../dom.js";
import { field, form, input, submitButton } from "../forms.js";
import { signIn } from "../session.js";
import { code } from "../widgets.js";

/** @import { View } from "../types.js" */

/** @returns {View} */
export function signInPage() {
  const name = input({ name: "username", required: true, autocomplete: "username" });
  const password = input({ type: "password", required: true, autocomplete: "current-password" });
  const fields = [field("Name", name), field("Password", password)];
  const content = h(
    "section",
    { class: "card sign-in" },
    h("h1", { class: "brand" }, h("img", { src: "console/favicon.svg", alt: "" }), "corecast"),
    form(() => signIn(name.value, password.value), fields, submitButton("Sign in")),
    h("small", {}, "For administrators and monitors. An administrator adds one with ", code("corecast user add"), "."),
  );
  return { content };
}
