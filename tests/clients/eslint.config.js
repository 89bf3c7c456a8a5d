// Paths are from the repository's root, where `npm run lint` starts ESLint.

import js from "@eslint/js";
import globals from "globals";

export default [
  js.configs.recommended,
  { files: ["tests/**/*.js"], languageOptions: { globals: globals.nodeBuiltin } },
  { files: ["src/**/*.js"], languageOptions: { globals: globals.browser } },
];
