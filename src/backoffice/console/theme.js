// Chooses the light or the dark theme, following the system unless the user has chosen. The colours are in the CSS.

import { select } from "./forms.js";
import { storage } from "./storage.js";

const KEY = "corecast-theme";

const { dataset } = document.documentElement;
dataset.theme = storage()?.getItem(KEY) ?? "system";

export function themeSwitch() {
  const control = select({ system: "System theme", light: "Light", dark: "Dark" }, dataset.theme);
  control.ariaLabel = "Theme";
  control.onchange = () => {
    dataset.theme = control.value;
    storage()?.setItem(KEY, control.value);
  };
  return control;
}
